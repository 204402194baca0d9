"""The names under which our trainer and our engine tell each other more than verl does."""

# Options of a batch.
SHARE_PREFIXES = "minigrid_share_prefixes"
SINGLE_PASS = "minigrid_single_pass"
ALLOWED_IDS = "minigrid_allowed_ids"  # under constrained choice, by ROW: the `allowed_ids` of its sequence

# A column: each sequence's number, since verl reorders them.
ROW = "minigrid_row"
# Another: whether a sequence is imitated.
IMITATED = "minigrid_imitated"

# Among an update's metrics: the tokens that went through the model.
COMPUTED_TOKENS = "minigrid_computed_tokens"
# And after a single pass: for each sequence, its number and an array of its trained tokens' log-probs and entropies.
SCORES = "minigrid_scores"
