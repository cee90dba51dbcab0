"""Classifies sentences by phrase patterns and by the keywords in lexicon.json."""

import re
from importlib.resources import files

import msgspec

from compactd.record.text.sentences import parse_word_set

_LEXICON = msgspec.json.decode(files(__package__).joinpath("lexicon.json").read_bytes())
_RULE_WORDS = parse_word_set(_LEXICON["rule"])
_RETRACTION_WORDS = parse_word_set(_LEXICON["retraction"])
FILLER_WORDS = parse_word_set(_LEXICON["filler"])
_KEYWORD_GROUPS = {
    word: group for group, words in _LEXICON["keyword groups"].items() for word in words.split()
}
_KEYWORDS = frozenset(_KEYWORD_GROUPS)
# Scripts without word separators are searched for stems.
_RULE_STEMS = re.compile(_LEXICON["rule stems"].replace(" ", "|"))
_RETRACTION_STEMS = re.compile(_LEXICON["retraction stems"].replace(" ", "|"))
_KEYWORD_STEMS = re.compile("|".join(word for word in _KEYWORD_GROUPS if not word.isascii()))
# Japanese has no spaces, but a change of script mostly begins a word or its ending.
_WORD = re.compile(
    r"[^\W_\u3040-\u9fff\uac00-\ud7a3]+"
    r"|[\u30a0-\u30ff]+|[\u3040-\u309f]{1,2}|[\u3100-\u9fff\uac00-\ud7a3]{1,2}"
)
_PUNCTUATION_TO_SPACE = bytes(byte if chr(byte).isalnum() else ord(" ") for byte in range(256))

BACK_REFERENCE = re.compile(
    r"(?:This|That|These|Those|It|They|Both|Then|So|But|However|Instead|Otherwise|Because|Which|Where"
    r"|Reason|After(?=:))\b"
    r"|(?:Want|Shall|Should|Would) [\w ]{1,25} (?:that|this|it)\?"
    r"|これ|それ|その|つまり|ただし|しかし|따라서|하지만|이는|그래서|因此|但是|所以"
)
REASON_PREFIX = re.compile(
    r"(?:Because|Reason:|Otherwise|But|However|Unless|Except|Only (?:if|when|after)|That way|The reason"
    r"|(?:This|That|It)(?: is|.s| happens) because)\b|なぜなら|ただし|왜냐하면|因为"
)
YES_OR_NO = re.compile(r"(?:yes|yeah|yep|no|nope|sure|ok|okay)\b|はい|いや|いいえ|네|아니", re.IGNORECASE)
OBJECTION = re.compile(
    r"(?:\w+, )?(?:no\b(?! (?:problem|worries))|nope|sorry|i mean\b|are you sure|that.s (?:not|wrong))"
    r"|.{0,60}\b(?:too? (?:much|complex)|not (?:correct|right|true|quite)|something else)\b|いや|違|아니",
    re.IGNORECASE,
)
ANNOUNCEMENT_PREFIX = re.compile(
    r"(?:(?:now|first|next|ok|okay|so|great|good|perfect)\W+)?(?:let me|let.s|i.ll|i will|i.m going to)"
    r" (?:also |now |just |first |quickly )?",
    re.IGNORECASE,
)
INTENT_PREFIX = re.compile(
    r"(?:(?:now|next|so|then|first),? )?"
    r"(?:(?:i|we) (?:also |still |now )?(?:need to|should|have to|must|will)"
    r"|i[’']ll|i[’']m (?:now )?\w+ing)\b",
    re.IGNORECASE,
)
READ_ONLY_VERB = re.compile(
    r"(?:check|look|read|run|inspect|search|start|verify|see|examine|try|find|analy|think|mark)"
)
_TRAILING_ANNOUNCEMENT = re.compile(
    r"(?:^|[.!\n] ?)(?:\w+,? )?let me (?!know)(?:[^.!?\n]|\.\w)*\.*$", re.IGNORECASE
)
ACKNOWLEDGMENT = re.compile(
    r".{0,13}?(?:\b(?:noted|understood|will do|(?:ll|will) remember|keep (?:that|this|it) in mind|from now on"
    r"|going forward|verstanden|notiert|entendido|anotado|compris|noté|понял|принято|учту|запомн)"
    r"|承知|覚えて|알겠|기억|明白|记住)",
    re.IGNORECASE,
)
_RULE_PHRASES = re.compile(
    r"\b(?:do not|make sure|from now|going forward|in mind|at most|at least|no more than|call me|can.t"
    r"|off.limits|max \d+|\d\w* (?:\w+ )?max)\b"
    r"|(?:^|[.!?\n]\s)\W{0,9}(?:please )?(?:no|use|keep|be|stop)\b"
)
_STRICT_RULE_KEYWORD = re.compile(
    r"\b(?:must|from now|going forward|in mind|allergic|budget|max|please|prefer)\b"
)
# "I don't see it" is a description and "never give up" is encouragement. Neither is a rule.
_RULE_FALSE_POSITIVE = re.compile(
    r"\b(?=[acdeikmnot'’])(?:(?:do not|don.?t|can.t|cannot) (?:really |even |quite )?(?:know|remember|recall"
    r"|see|seem|think|understand|feel|find|get it|tell|have (?:a|an|the|my)|work|mind|worry|believe|wait)\b"
    r"|(?:can.t|cannot) (?:imagine|stop|beat|help)\b"
    r"|(?:always|never|ever|only) (?:really|quite|been|had|was|got|gets?|knew|thought|saw|heard|seen"
    r"|\w+[^e]ed|here|there|so|nice|great|good)\b"
    r"|(?<=\w )(?:always|never) \w+[^su]s\b|i (?:always|never|only)\b(?! (?:want|use|eat|work))"
    r"|(?:never|don.?t)(?: ever)? (?:give up|quit|lose (?:hope|heart)|stop \w+ing|let (?:any\w+|it|that))\b"
    r"|keep (?:it up|up|at it|\w+ posted|on|\w+ing)\b"
    r"|(?:is|['’]s) (?:so |really )?important\b(?! (?:that|to))|no (?:problem|worries|way|doubt)\b"
    # These phrases are descriptive, not imperative.
    r"|(?:i.m|i.ll|it.s|they|they.re) (?:always|never)\b(?! (?:allowed|available|use|ok))|not only"
    r"|i(?:.ll)? (?:\w+ )?remember|must-"
    r"|must (?:really (?:enjoy|love|like|miss)|be (?:an? )?(?:awesome|wonderful|great|nice|fun))"
    r"|must(?: have|.ve| be (?:so|really)| feel)|never know|^no,|keep .{1,30} (?:going|up|coming)\b)"
)
_RETRACTION_PHRASES = re.compile(
    r"\b(?:never mind|no longer|after all|changed? (?:of|my) (?:mind|plans?)|second thoughts?"
    r"|take (?:that|it) back|we(?:.ve| have)? (?:moved|changed)|instead(?:\W*$|[.!\n])|we (?:\w+ ){1,4}now"
    r"|(?:can|may) now|(?:cancel|drop|skip|strike) (?:that|the last|what i)|(?:fine|ok|okay|allowed) now)\b"
    r"|(?:^|[,.!?] |\n)\W{0,3}(?:(?:oh|ok|hmm|wait|please|just|you can)\W+)?(?:actually|forget|ignore)\b"
)
# Each phrase contains one of these words, so text without them skips the regex search.
_RULE_PREFILTER_WORDS = parse_word_set(
    "not sure now forward mind most least max call t limits no use keep be stop"
)
_RETRACTION_PREFILTER_WORDS = parse_word_set(
    "mind longer after plan plans second back moved changed instead now cancel drop skip strike actually"
    " forget ignore"
)

_MAX_ANNOUNCEMENT_CHARS = 200
_MAX_RULE_PREFIX_CHARS = 60


def extract_words(text: str) -> frozenset[str]:
    """Return the lowercase words of `text`. Most Chinese, Japanese and Korean words are character pairs."""
    text = text.lower().replace("’", "'")
    return frozenset(
        text.encode().translate(_PUNCTUATION_TO_SPACE).decode().split()
        if text.isascii()
        else _WORD.findall(text)
    )


def ends_with_announcement(reply: str) -> bool:
    """Return whether `reply` ends with a colon or matches `_TRAILING_ANNOUNCEMENT`."""
    return (
        reply.endswith((":", "："))
        or _TRAILING_ANNOUNCEMENT.search(reply[-_MAX_ANNOUNCEMENT_CHARS:]) is not None
    )


def find_keyword_groups(text: str, words: frozenset[str]) -> list[str]:
    """Return the keyword groups, such as "cause", that have a keyword in `text`."""
    keywords = sorted(words & _KEYWORDS)
    if not text.isascii():
        keywords += _KEYWORD_STEMS.findall(text)
    return list(map(_KEYWORD_GROUPS.__getitem__, keywords))


def _has_rule_keyword(lowercase_text: str, words: frozenset[str]) -> bool:
    return bool(
        not _RULE_WORDS.isdisjoint(words)
        or (not _RULE_PREFILTER_WORDS.isdisjoint(words) and _RULE_PHRASES.search(lowercase_text))
        or (not lowercase_text.isascii() and _RULE_STEMS.search(lowercase_text))
    )


def is_rule_sentence(sentence: str, words: frozenset[str]) -> bool:
    """Return whether `sentence` states a constraint or a preference."""
    lowercase_text = sentence.lower()
    if not _has_rule_keyword(lowercase_text, words):
        return False
    filtered_text = _RULE_FALSE_POSITIVE.sub("", lowercase_text)
    return _has_rule_keyword(filtered_text, extract_words(filtered_text))


def is_strict_rule(rule: str) -> bool:
    """Return whether `rule` is imperative, as in "never do that", or has an unambiguous keyword."""
    prefix = " ".join(rule[:_MAX_RULE_PREFIX_CHARS].split()[:2])
    return is_rule_sentence(prefix, extract_words(prefix)) or bool(
        _STRICT_RULE_KEYWORD.search(rule.lower()) or _RULE_STEMS.search(rule)
    )


def is_retraction(sentence: str, words: frozenset[str]) -> bool:
    """Return whether `sentence` retracts or amends an earlier statement."""
    return bool(
        not _RETRACTION_WORDS.isdisjoint(words)
        or (
            not _RETRACTION_PREFILTER_WORDS.isdisjoint(words) and _RETRACTION_PHRASES.search(sentence.lower())
        )
        or (not sentence.isascii() and _RETRACTION_STEMS.search(sentence))
    )
