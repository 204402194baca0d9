"""From a reply to commands. An empty result means an invalid action: a wrong guess would be trained on as if meant."""

import re
import string
import unicodedata

from minigrid_agentloop.episode.actions import SKILL_PATTERN
from minigrid_agentloop.episode.answers import Answer, marked_answer, own_turn, without_thoughts

_THING = r"(?: (?:it|(?:the |a |an |that |this )?(?:(?!to )\w+ ){0,2}(?:ball|key|box|door|object|item)))"
# Phrases that name a command even in the middle of a sentence.
_PHRASES = {
    "turn left": r"(?:turn|rotate|go|move) ?(?:to (?:the |your |my )?)?left",
    "turn right": r"(?:turn|rotate|go|move) ?(?:to (?:the |your |my )?)?right",
    "go forward": r"(?:go|move|step|walk|continue|proceed) ?(?:one step )?(?:forwards?|straight(?: ahead)?|ahead)",
    "pickup": rf"(?:pick ?up{_THING}?|pick{_THING} up|(?:grab|take){_THING})",
    "drop": rf"(?:drop{_THING}?|put{_THING}? down{_THING}?)",
    "toggle": rf"(?:toggle{_THING}?|(?:open|unlock|close){_THING})",
}
# Words that name one only when they are the whole answer: "the ball is on the left" is no order to turn.
_WORDS = {
    "turn left": "left",
    "turn right": "right",
    "go forward": "forwards?|straight|ahead|advance",
    "pickup": "pick|grab|take",
    "drop": "release",
    "toggle": "open|unlock|interact",
    "done": "done|finish(?:ed)?",
}
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_COUNTS = {"once": 1, "one": 1, "twice": 2, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6}
_REPEAT = rf"(?: x? ?(?P<count>[1-9]\d?|{'|'.join(_COUNTS)})(?: ?(?:x|times?|steps?|cells?))?)?"
_EXACT = {
    command: re.compile(rf"(?:{'|'.join(filter(None, (_PHRASES.get(command), word)))}){_REPEAT}")
    for command, word in _WORDS.items()
}
_MENTION = {
    command: re.compile(rf"\b{phrase}\b(?! (?:door|ball|key|box|wall|room))") for command, phrase in _PHRASES.items()
}

_ITEM = "\u2022"  # stands for any bullet or number at the start of a line
_BULLET = re.compile(r"^ *(?:[-*+\u2022]|\d+[.)]) ", re.MULTILINE)
_MARKUP = re.compile(r"```\w*\n|[*`\"'#\[\]{}\u2018\u2019\u201c\u201d]|^ *> ", re.MULTILINE)
_LABEL = re.compile(r"\b(?:(?P<kind>\w+) )?(?:actions?|answer|command|move|now) ?[:=]")
_RECAP = "available|valid|possible|allowed|candidate|each|example|previous|prior|earlier|past|last|recent"
_RECAP_HEADING = re.compile(rf"\b(?:{_RECAP}|options|so far|history)\b")
_REPEATED_LABEL = re.compile(r"(?<=\n)actions? ?:")
_STATED = re.compile(r"\b(?:best|correct|right|next|final|my|the) (?:action|answer|move) is:? (.*)")
_THOUGHT = re.compile(r"^(?:thoughts?|reasoning) ?:.*", re.MULTILINE)
_EXAMPLE = re.compile(r"\b(?:form|format|example|e\.g|such as|like|instance)\b")
_SECOND_THOUGHT = re.compile(r"\b(?:wait|actually|on second thought|scratch that|correction)\b|\A\W*or\b")
_SEPARATOR = re.compile(r"[,;]|->|\u2192|\band\b|\bthen\b")
_EXPLANATION = re.compile(r"(?: \(| [-\u2013\u2014] |\. |,? (?:because|since|to (?!the|your|my)|, ?reason)).*")
_CLAUSE_END = re.compile(r"(?<=[.!?;\n])|(?=\b(?:but|so(?! far)|therefore|instead|because|since|rather than)\b)")
_NOT_MEANT = re.compile(
    r"\?|\b(?:no|not|never|cannot|\w*(?:do|ca|wo|ld|did|does|is)nt|avoid|could|might|may|maybe|would|if|unless|"
    r"either|or|already|tried|unable|impossible|wrong|block(?:s|ed)?|"
    r"previously|earlier|so far|last (?:turn|time|step|move|action)|chose|did|was|were|"
    r"instead of|rather than|because|since|so that|so (?:i|we|you) can|mission|goal is|task is)\b"
)
# After any other word, "to" gives the purpose of something else: "get closer to pick up the key".
_INTENDS = re.compile(
    r"\b(?:needs?|ha(?:ve|s)|want|going|choose|decided?|opt|plan|try|like|time|best|better|is|be):? to \Z"
)
# A move is only recalled where its clause speaks of the past, and has not come back to the present before the move.
_BACK_THEN = re.compile(
    r"\b(?:ago|last(?! (?:room|door|cell|key|ball|box))|previous|prior|earlier|recent|recently|formerly|originally|"
    r"initially|history|recap|recall|remember|just now|back then|(?:until|till|up to|before) (?:now|this|that)|"
    r"before(?= ?(?:[.,:;]|$)))\b"
)
_PAST_VERB = (
    r"(?!decided|need|proceed|followed|required|recommended)\w{2,}ed|went|gone|took|taken|made|said|told|gave|given|got|had|kept|been|done|sent|ran|"
    r"led|brought|began|thought|meant"
)
_DID = re.compile(rf"\b(?:(?:i|we|you)(?:ve| have)?|having|after)(?: just| then| first| also)? (?:{_PAST_VERB})\b")
_HAD_EFFECT = re.compile(rf" (?:has |have |just )*(?:{_PAST_VERB})\b")
_PRESENT = re.compile(r"\b(?:will|ill|shall|lets|should|must|need to|(?<!just )(?<!til )(?<!to )now|next|this time)\b")
_SEQUEL = re.compile(r"\W*(?:and )?(?:then|after that|afterwards)\b")
_NEXT = re.compile(r"\b(?:next|so|this (?:time|turn)) ?[:,] (.*)\Z")
_DECIDED = re.compile(r"\b(?:so|therefore|instead|ill|i will|i choose|lets)\b")
_LATER = re.compile(r"\b(?:then|after|afterwards|next|later|finally|first|once|before)\b")
_UNSETTLED = re.compile(r"\b(?:or|wait|actually)\b|/|\?")
_ASIDE = re.compile(r"(?<=\w) \((?!or\b)[^()\n]*\)")
# Moves that are no command. Beside one of these, a command is only a part of what was meant.
_OTHER_MOVE = re.compile(r"\b(?:turn around|(?:go|move|step) back|find|(?:go|move|walk|get) to the (?!left|right))")
# Words that leave a skill the same: articles, "it", and a door's state, before its name or after it in brackets.
_SKILL_FILLER = re.compile(r"\b(?:the|an?|it|closed|locked)\b|(?<= )open\b| \((?!or\b)[a-z, ]{1,60}\)")


def parse_commands(reply: str, max_actions: int = 1, cut_off: bool = False) -> list[str]:
    """Read MiniGrid commands. The list may be longer than `max_actions`; the caller plays the first ones."""
    text, answer = _find_answer(reply)
    commands = _read_answer(answer, cut_off) if answer else _read_unlabelled(text, cut_off)
    if max_actions == 1:
        return commands[:1] if len(set(commands)) == 1 else []
    return commands


def parse_skill(reply: str, cut_off: bool = False) -> str | None:
    """Read a skill from a line that holds nothing else. None is looked for in prose, where missions sound the same."""
    text, answer = _find_answer(reply)
    lines = (answer.text if answer else text).strip().splitlines()
    after = "\n".join([*lines[1:], answer.after]).strip() if answer else ""
    if not lines or _SECOND_THOUGHT.search(after) or (cut_off and not after):  # a twin's number may have been cut
        return None
    skills = [_as_skill(line) for line in lines]
    chosen = skills[0] if answer else skills[-1]
    return chosen if set(skills) <= {chosen, None} else None


def parse_pattern(reply: str, pattern: re.Pattern[str]) -> list[str]:
    """Read another game's action: the match of `pattern` on the last line that has one, unless that line has two."""
    for line in reversed(without_thoughts(reply).splitlines()):
        matches = _matches(line, pattern)
        if matches:
            return list(matches) if len(matches) == 1 else []
    return []


def _find_answer(reply: str) -> tuple[str, Answer | None]:
    """Return the reply's plain text without its thoughts, and what a mark or a label sets apart as the answer."""
    text = _folded(without_thoughts(reply))
    marked = marked_answer(text)
    if marked:
        return "", Answer(*map(_plain, (marked.text, marked.before, marked.after)))
    text = _plain(text)
    return _THOUGHT.sub("", text), _labelled_answer(text)


def _as_skill(line: str) -> str | None:
    words = " ".join(_SKILL_FILLER.sub("", line.strip(" \n.!<>")).replace("pickup", "pick up").split())
    return words if re.match(SKILL_PATTERN, words) else None


def _matches(line: str, pattern: re.Pattern[str]) -> set[str]:
    """Each as it is written where the pattern takes that, and else in lower case."""
    found = [*pattern.finditer(line), *pattern.finditer(line.translate(_LOWER_CASE))]
    matches = set()
    end = 0
    for match in sorted(found, key=lambda match: (match.start(), -match.end())):
        if match[0] and match.start() >= end:
            matches.add(match[0])
            end = match.end()
    return matches


def _folded(text: str) -> str:
    pieces = (text[start : start + 256] for start in range(0, len(text), 256))  # a long run of accents is slow to sort
    return "".join(unicodedata.normalize("NFKC", piece) for piece in pieces).casefold()


def _plain(text: str) -> str:
    text = _MARKUP.sub("", _BULLET.sub(f"{_ITEM} ", text))
    text = re.sub(r"(?<=[a-z])-(?=[a-z])|_|\(\)", " ", text)
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def _labelled_answer(text: str) -> Answer | None:
    """What follows the last label. Labelled lines that follow each other are one list."""
    labels = [label for label in _LABEL.finditer(text) if not _is_a_recap(text, label)]
    if not labels:
        return None
    text = own_turn(text, labels[0].end())
    labels = [label for label in labels if label.end() <= len(text)]
    # Beside an answer, a next action is a plan, and "now:" is only talk.
    firm = [label for label in labels if label["kind"] != "next" and "now" not in label[0]]
    *earlier, first = firm or labels
    while earlier and _REPEATED_LABEL.match(text, first.start()):
        line = text[earlier[-1].end() : first.start()]
        if not (_read_list(line) or _as_skill(line)):
            break
        first = earlier.pop()
    answer = _REPEATED_LABEL.sub("", text[first.end() :])
    if "now" in first[0] and not _read_list(answer):
        return None
    return Answer(answer, before=text[: first.start()])


def _is_a_recap(text: str, label: re.Match[str]) -> bool:
    """Such as "valid actions:" and "last turn's action:"."""
    if label["kind"] in ("next", "final") or "now" in label[0]:
        return False
    phrase = re.split(r"[.,:;!?\n]", text[max(0, label.start() - 16) : label.end() - 1])[-1]
    return bool(re.fullmatch(_RECAP, label["kind"] or "") or _BACK_THEN.search(phrase))


def _read_list(line: str) -> list[str]:
    """Read a line that holds commands and nothing else."""
    commands: list[str] = []
    for item in filter(None, (item.strip(f" \n.!<>(){_ITEM}") for item in _SEPARATOR.split(line))):
        for command, pattern in _EXACT.items():
            match = pattern.fullmatch(item)
            if match:
                count = match["count"] or "1"
                commands += [command] * (_COUNTS.get(count) or int(count))
                break
        else:
            return []
    return commands


def _read_block(lines: list[str]) -> tuple[list[str], list[str]]:
    """Read lines for as long as each holds only commands. Return those, and the lines that are left."""
    commands: list[str] = []
    for number, line in enumerate(lines):
        read = _read_list(line)
        if not read:
            is_same_list = number and line.startswith(_ITEM) and lines[number - 1].startswith(_ITEM)
            if is_same_list:  # part of a plan is not the plan
                return [], lines
            return commands, lines[number:]
        commands += read
    return commands, []


def _read_answer(answer: Answer, cut_off: bool) -> list[str]:
    lines = _ASIDE.sub("", answer.text).strip().splitlines() or [""]
    commands, rest = _read_block(lines)
    if not commands:
        is_unfinished = cut_off and len(lines) == 1 and not answer.after
        if _UNSETTLED.search(lines[0]) or (lines[0].startswith(_ITEM) and len(lines) > 1):
            return []
        commands = _read_list(_EXPLANATION.sub("", lines[0]))
        if not commands and not is_unfinished:
            commands = _read_prose(lines[0])
        rest = lines[1:]
    after = "\n".join([*rest, answer.after]).strip()
    if _SECOND_THOUGHT.search(after) and (cut_off or _names_another(after, commands)):
        return []
    line_before = answer.before.strip().rpartition("\n")[2]
    if cut_off and after and _EXAMPLE.search(line_before):  # it was still recalling the instructions
        return []
    return commands


def _read_unlabelled(text: str, cut_off: bool) -> list[str]:
    lines = _without_recaps(text.strip().splitlines())
    _, earlier = _read_block(lines[::-1])
    commands, _ = _read_block(lines[len(earlier) :])
    others = earlier
    if not commands:
        commands, others = _read_block(lines)
        meant_later = {command for _, found in _firm_clauses("\n".join(others)) for command in found}
        if commands and not meant_later <= set(commands):
            return []
    if any(set(_read_list(line)) - set(commands) for line in others):  # a list that other lines break up
        return []
    if commands or cut_off:  # talk that never reached its end has not decided anything
        return commands
    return _read_prose("\n".join(lines))


def _without_recaps(lines: list[str]) -> list[str]:
    """Leave out each heading such as "my earlier moves:", and the commands that are listed under it."""
    kept = []
    in_recap = False
    for line in lines:
        is_heading = line.endswith(":") and bool(_RECAP_HEADING.search(line))
        in_recap = is_heading or (in_recap and (line.startswith((_ITEM, "(")) or bool(_read_list(line))))
        if not in_recap:
            kept.append(line)
    return kept


def _names_another(text: str, commands: list[str]) -> bool:
    return any(pattern.search(text) for command, pattern in _MENTION.items() if command not in commands)


def _read_prose(text: str) -> list[str]:
    stated = _STATED.search(text)
    if stated and not _LATER.search(text.replace("next", "")) and _read_list(stated[1]):
        return _read_list(stated[1])
    clauses = _firm_clauses(text)
    if not clauses and (announced := _NEXT.search(text[-80:])):
        return _read_list(announced[1])
    if not clauses or _OTHER_MOVE.search(clauses[-1][0]):
        return []
    last_clause, last_commands = clauses[-1]
    if _SEQUEL.match(last_clause) and _names_another(text, last_commands):  # a later step, of a plan or of the past
        return []
    undisputed = all(commands == last_commands for _, commands in clauses)
    decided = _DECIDED.search(last_clause) and not _LATER.search(text)
    return last_commands if len(last_commands) == 1 and (undisputed or decided) else []


def _firm_clauses(text: str) -> list[tuple[str, list[str]]]:
    """Return the clauses that name commands without denying, recalling or merely weighing them."""
    clauses = []
    for clause in _CLAUSE_END.split(text):
        commands = [
            command
            for command, pattern in _MENTION.items()
            if any(_is_chosen(clause, mention) for mention in pattern.finditer(clause))
        ]
        if commands and not _NOT_MEANT.search(clause):
            clauses.append((clause, commands))
    return clauses


def _is_chosen(clause: str, mention: re.Match[str]) -> bool:
    lead = clause[max(0, mention.start() - 120) : mention.start()]
    tail = clause[mention.end() : mention.end() + 32]
    is_a_purpose = (lead == "to " or lead.endswith((" to ", "\nto "))) and not _INTENDS.search(lead)
    *before_present, lead = _PRESENT.split(lead)
    is_recalled = _DID.search(lead) or _BACK_THEN.search(lead)
    if not before_present:
        is_recalled = is_recalled or _HAD_EFFECT.match(tail) or _BACK_THEN.search(tail)
    return not (is_a_purpose or is_recalled)
