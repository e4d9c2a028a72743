"""The runtime's error codes, with the real one's numbers."""

from enum import IntEnum

from cannsim_perf.errors import Fault


class Code(IntEnum):
    INVALID_PARAM = 100000
    REPEAT_INITIALIZE = 100002
    INVALID_FILE = 100003
    REPEAT_FINALIZE = 100037
    PARAM_INVALID = 107000
    INVALID_DEVICEID = 107001
    CONTEXT_NULL = 107002
    STREAM_CONTEXT = 107003
    EVENT_TIMESTAMP_INVALID = 107006
    CAPTURE_DEPENDENCY = 107024
    STREAM_UNJOINED = 107025
    MODEL_CAPTURED = 107026
    STREAM_CAPTURED = 107027
    EVENT_CAPTURED = 107028
    STREAM_NOT_CAPTURED = 107029
    CAPTURE_MODE_NOT_SUPPORT = 107030
    STREAM_CAPTURE_IMPLICIT = 107031
    STREAM_CAPTURE_CONFLICT = 107032
    STREAM_CAPTURE_UNMATCHED = 107036
    STREAM_CAPTURE_WRONG_THREAD = 107038
    CAPTURE_MODE_BLOCK_ASYNC = 107041
    ACLNN_PARAM_NULLPTR = 161001
    ACLNN_PARAM_INVALID = 161002
    FEATURE_NOT_SUPPORT = 207000
    MEMORY_ALLOCATION = 207001
    NO_EVENT_RESOURCE = 207007
    NO_STREAM_RESOURCE = 207008
    ACLNN_RUNTIME_ERROR = 361001
    INTERNAL_ERROR = 507000
    AICORE_TIMEOUT = 507014
    AICORE_EXCEPTION = 507015
    AICPU_EXCEPTION = 507018
    KERNEL_LOOKUP = 507027
    KERNEL_DUPLICATE = 507028
    VECTOR_CORE_TIMEOUT = 507034
    VECTOR_CORE_EXCEPTION = 507035
    STREAM_SYNC_TIMEOUT = 507046
    EVENT_SYNC_TIMEOUT = 507047
    STREAM_CAPTURE_INVALIDATED = 507903
    ACLNN_INNER = 561000
    ACLNN_INNER_NULLPTR = 561103


class AclError(Fault):
    """A call that the real runtime refuses. The ACL faces hand `code` to the program instead of raising."""

    def __init__(self, code: int, explanation: str) -> None:
        super().__init__(int(code), explanation)
        self.code = int(code)
        self.explanation = explanation

    def __str__(self) -> str:
        return f"{self.explanation} (error {self.code})"
