"""The values of `format` that are enforced, as patterns."""

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d{{3}}|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"({_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})|23:59:60(\.\d+)?([Zz]|[+-]00:00))"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_IN_A_NAME = rf"([\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_IN_A_PATH = rf"({_IN_A_NAME}|[:@])"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more, and an IPv4 address for the last two."""
    ways = [f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        after = [f"({_GROUP}:){{0,{6 - before}}}{_GROUP}"] * (before < 7)
        after += [f"({_GROUP}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        ways.append(f"{':'.join([_GROUP] * before)}::({'|'.join(after)})?")
    return f"({'|'.join(ways)})"


_AUTHORITY = rf"(({_IN_A_NAME}|:)*@)?(\[{_ipv6()}\]|{_IN_A_NAME}*)(:\d*)?"
_PATH = rf"(//{_AUTHORITY}(/{_IN_A_PATH}*)*|/?({_IN_A_PATH}+(/{_IN_A_PATH}*)*)?)"

FORMATS = {
    "date": _DATE,  # these four are RFC 3339's
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@({_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(\?({_IN_A_PATH}|[/?])*)?(#({_IN_A_PATH}|[/?])*)?",  # RFC 3986
}
