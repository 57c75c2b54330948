"""Detects tags that hold a location, by key or by value."""

import re

_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # also splits camel case
_KEY_WORD_PATTERN = re.compile(
    r"loci?|lat|lon|long|lng|latlo?ng?|coords?|geo|iarl|gps.*|geo(tag|loc|hash|pos|point|code|lat|lon|data).*"
    r"|places?|city|venue|address|placename|(recording|recorded|capture|camera|site|map|pos)(lat|lon|lng|place|city)"
    r"|.*((?<!al)(?<!re)(?<!dis)location|latitude|longitude|altitude|coordinates?\b|xyz|gps).*"
)
_VALUE_PATTERN = re.compile(
    r"GPS(Lat|Long|Coord)"  # XMP
    r"|(?<![\w.])[+-]\d\d(\d\d){0,2}(\.\d+)?[+-]\d{3}(\d\d){0,2}(\.\d+|/)"  # ISO 6709
    r"|(?<![\d.])\d\d?\.\d{3,}°? ?[NS]?(\s*[,;/]\s*|\s+|%2C)[EW+-]?\d{1,3}\.\d{3,}(?![\d.]*\d ?(dB|s\b))"  # degrees
    r"|(?<![\w.])(\d\d?\.\d+°? ?[NS][ ,;/]*\d{1,3}\.\d+°? ?[EW]\b"  # degrees with hemispheres
    r"|[NS] ?\d\d?[.° ][\d .'\"]*[ ,;/]+[EW] ?\d{1,3}[.° ] ?\d)"
    r"|\d ?(°|deg)[\d .'\"\u2032\u2033]*[NS]\b.{0,3}\d+(\.\d+)? ?(°|deg)"  # degrees, minutes and seconds
    r"|\b(geo:|[Ll]at(itude)?\W{1,4})-?\d\d?\.\d"
)
_NUMBER_PAIR_PATTERN = re.compile(r"[+-]?\d\d?\.\d+[ ,;/]+[+-]?\d{1,3}\.\d+")


def is_location_tag(key: str, value: str) -> bool:
    """Return whether a word of `key` names a location, or `value` contains coordinates."""
    words = [word.lower() for word in _WORD_PATTERN.findall(key)]
    if "long" in words and len(words) > 1:  # as in "long_description"
        words.remove("long")
    if {"position", "pos"} & set(words) and _NUMBER_PAIR_PATTERN.match(value):  # Otherwise it is a track number.
        return True
    return any(map(_KEY_WORD_PATTERN.fullmatch, words)) or bool(_VALUE_PATTERN.search(value))
