"""What a model writes around its thought and its answer, and the way between that and plain text."""

import re
from dataclasses import dataclass

from minigrid_agentloop.episode.answers import has_thought_marker, open_thought, split_thought, thought_in


@dataclass(frozen=True)
class ReplyMarks:
    """After its prompt a model writes `before_thought THOUGHT after_thought header ANSWER footer`, and its end token.

    Any of them may be empty. Muse Glimmer's header is ` to=user<|message|>`, and Qwen3 has only a thought's marks.
    """

    opened: str = ""  # the mark with which the prompt itself has opened a thought
    header: str = ""  # a call has none
    no_thought: str = ""  # stands in a thought's place where there is none
    before_thought: str = ""
    after_thought: str = ""
    footer: str = ""

    def read(self, written: str) -> str:
        """The plain text: a thought between marks that the parser knows, and the answer."""
        text = written.removesuffix(self.footer)
        for mark, known in ((self.before_thought, "<think>"), (self.after_thought, "</think>"), (self.header, "")):
            if mark.strip() and not has_thought_marker(mark):
                text = re.sub(f" ?{re.escape(mark.strip())}", known, text)
        return self.opened + text

    def write(self, text: str, call: str | None = None) -> str:
        """A plain text as the model would write it, up to the footer. A `call` takes the answer's place."""
        if open_thought(text):
            return text.removeprefix(self.opened)
        thought, answer = split_thought(text)
        if not thought:
            thought = self.no_thought
        elif self.after_thought.strip() in thought:
            thought = thought.removeprefix(self.opened)
        else:
            thought = self.before_thought + thought_in(thought) + self.after_thought
        return thought + (call or self.header + answer.removeprefix(self.header))
