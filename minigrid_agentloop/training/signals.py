"""The names under which our trainer and our engine tell each other more than verl does."""

# Options of a batch.
SHARE_PREFIXES, SINGLE_PASS = "minigrid_share_prefixes", "minigrid_single_pass"
# A column: each sequence's number, since verl reorders them.
ROW = "minigrid_row"
# Among an update's metrics: the tokens that went through the model and, after a single pass, for each sequence its
# number and an array of its trained tokens' log-probs and entropies.
COMPUTED_TOKENS, SCORES = "minigrid_computed_tokens", "minigrid_scores"
