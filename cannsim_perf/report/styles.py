"""The colours and names of the kinds of event, which the pictures and the page share."""

WAIT = "waits for a flag"
# By kind of event: its entry in the legend and its colour. The pipes' colours suit colour-blind readers.
STYLES = {
    "call": ("host call", "#7f7f7f"),
    "sync": ("host waits", "#f0e6d2"),
    "kernel": ("kernel", "#332288"),
    "memcpy": ("copy", "#117733"),
    "collective": ("collective", "#882255"),
    "link": ("link in use", "#44aa99"),
    "HCCL": ("AIV in a collective", "#aa4499"),
    "AICPU": ("AICPU", "#8c6d31"),
    "S": ("S issue", "#b5b35c"),
    "MTE2": ("MTE2 load", "#56b4e9"),
    "MTE1": ("MTE1 to L0", "#0072b2"),
    "M": ("M cube", "#d55e00"),
    "FIX": ("FIX from L0C", "#cc79a7"),
    "V": ("V vector", "#009e73"),
    "MTE3": ("MTE3 store", "#e69f00"),
    WAIT: (WAIT, "#dde3ea"),
}
# The kind whose colour a cause on the critical path takes, where that is not a kind itself.
_CAUSE_KINDS = {
    "host calls": "call",
    "kernel starts and barriers": "kernel",
    "collective engines": "collective",
    "links": "link",
    "host link": "memcpy",
    "copy starts": "call",
    "sleep": "sync",
    "device copies": "memcpy",
    "FIX to GM": "FIX",
}


def cause_colour(cause: str) -> str:
    return STYLES.get(_CAUSE_KINDS.get(cause, cause), ("", "#b8c2cc"))[1]
