"""The constants that user space shares with the probes. probes/records.h and probes/readers/ explain each."""

from enum import IntEnum

from ebpf_trace.kernel.c_types import defines, enum

MAX_FUNCTIONS = 8192
MAX_ACCOUNTS = 4096
NODE_ACCOUNT = 0
CHUNK_POINTS = 1024
CHUNK_PROCESSES = 256
CHUNK_ROWS = 256
SPILLED = 0x40000000
KNOWN_ROWS = 128
KNOWN_THREADS = 4096
MAX_DEPTH = 32
MAX_REGION_DEPTH = 32
STINT_KINDS = 32
STINT_STATES = 7
MAX_PROGRAM_RANGES = 32
HITS_PER_SAMPLE = 32
WINDOW_UNIT_BITS = 8
INCOME_BITS = 20
OVERFLOW_SLOTS = 8
LATENCY_BUCKETS = 338
SIZE_BUCKETS = 43
TABLES = 3
LOST_REASONS = 6
CALL_COMPARE_AND_SWAP = 0x7CA5
WINDOW_GENERATION = 0x80000000
PAUSED = 0x8000000000000000
MARKERS_OFF = 0xFFFFFFFFFFFFFFFF
REQUESTS_OFF = 0xFFFFFFFFFFFFFFFF

MAX_REQUESTS = 32768
TENSOR_TYPES = 64
MAX_COMM_HANDLES = 16384
COMMS_OF_A_PROCESS = 256
UNKNOWN_COMM = 1
MAX_RUNS = 22
COMM_NAME_BYTES = 64
MAX_AWAITED = 64
RECENT_POLLS = 16
MAX_KERNEL_HANDLES = 32768
MAX_KERNEL_NAMES = 8192
KERNEL_NAME_BYTES = 1024
KERNEL_IS_NAMED = 0x8000000000000000
MAX_REGION_HANDLES = 32768
MAX_REGION_NAMES = 8192
REGION_NAME_BYTES = 256
REGIONS_OF_A_PROCESS = 256
NAME_KIND = 0xE000000000000000
NAME_IS_PHASE = 0x1000000000000000
NAME_BITS = 0xFFFFFFFFFFFFFFF
NAME_ADDRESS_BITS = 48
VALUE_SETTINGS_WORD = 7

LOOK_PAGES = 7
LOOK_RETURNS = 16
LOOK_REGISTERS = 36
ALWAYS = 0x10000

defines(globals())


@enum("MAP")
class MapId(IntEnum):
    """How a compiled program names a map."""

    CONTROL = 0
    POINTS = 1
    PROCESSES = 2
    THREADS = 3
    ROWS = 4
    ROW_OF = 5
    DETAILS = 6
    FREE_ROWS = 7
    FREE_THREADS = 8
    ENROLMENTS = 9
    SAMPLED = 10
    THREAD_OF = 11
    HOLDS = 12
    READERS = 13
    ALERTS = 14
    TIMELINE = 15
    REQUESTS = 16
    COMM_OF = 17
    KERNEL_OF = 18
    KERNEL_NAMES = 19
    REGION_OF = 20
    REGION_NAMES = 21
    SAMPLING = 22
    WATCHES = 23
    ODDS = 24
    SAMPLES_0 = 25
    SAMPLES_1 = 26
    SAMPLER_CPU = 27
    LOOKS = 28
    SPILLED_THREADS = 29
    HOLD_FILTERS = 30
    DULL_FILES = 31


@enum("STATE")
class State(IntEnum):
    """What the sampler finds a thread doing."""

    WAITING = 0
    USER = 1
    KERNEL = 2
    PREEMPTED = 3
    THROTTLED = 4
    IO = 5
    SLEEP = 6
    RUNNING = 7
    NEIGHBOUR = 8
    GONE = 9


@enum("TABLE")
class Table(IntEnum):
    """The tables whose entries the probes allocate."""

    THREADS = 0
    ROWS = 1
    DETAILS = 2


@enum("LOST")
class Lost(IntEnum):
    """Why a call, or part of one, went unrecorded."""

    TABLE_FULL = 0
    THREADS_FULL = 1
    DETAILS_FULL = 2
    TOO_DEEP = 3
    TIMELINE_FULL = 4
    REGIONS_FULL = 5


@enum("ROLE")
class LinkRole(IntEnum):
    """What a hit on one of a link's instructions means."""

    SESSION = 0
    ENTRY = 1
    RETURN = 2
    EXIT = 3
    TAIL_CALL = 4
    SHARED_EXIT = 5
    SHARED_TAIL_CALL = 6


@enum("ERRORS")
class Errors(IntEnum):
    """How a function's result shows a failure."""

    NONE = 0
    NONZERO = 1
    NEGATIVE = 2
    NULL = 3
    MINUS_ONE = 4


@enum("POINT")
class PointFlag(IntEnum):
    """The bits of `PointRecord.flags`."""

    RUNS_USER_CODE = 0x1
    INNER = 0x2
    BINDING = 0x4
    SIZED = 0x8
    SILENT = 0x10
    POLL = 0x20
    CHEAP = 0x40
    AT_EXITS = 0x80
    UNTIMED = 0x100
    CALLER = 0x200
    READ_RETURN = 0x400
    BODY = 0x800
    STATUS = 0x1000
    MAY_RECURSE = 0x2000
    CALLS_BACK = 0x4000
    COMMUNICATES = 0x8000


@enum("FRAME")
class FrameFlag(IntEnum):
    """The bits of `Frame.flags`."""

    DELEGATE = 0x1
    SIZED = 0x2
    PEER = 0x4
    TAG = 0x8
    FAILED = 0x10
    IN_WINDOW = 0x20
    VALUE = 0x40
    VALUE_LATE = 0x80
    PAUSED = 0x100
    PARTY = 0x200
    ROOT = 0x400
    EXCHANGE = 0x800


@enum("PASS")
class PassFlag(IntEnum):
    """The bits of `RegionPass.flags`."""

    LAPSES = 0x1
    UNRECORDED = 0x2


@enum("PROCESS")
class ProcessFlag(IntEnum):
    """The bits of `ProcessRecord.flags`. The first three and the last are a process's timing."""

    AT_EXITS = 0x1
    CANCELS = 0x2
    THROWS = 0x4
    ACTIVE = 0x8
    SWITCHES_STACKS = 0x10
    HAS_FRAMEWORK = 0x20


@enum("DETAIL")
class DetailKind(IntEnum):
    """What an entry of the details table counts."""

    NONE = 0
    CALLER = 1
    ERROR = 2
    PEER_OUT = 3
    PEER_IN = 4
    DIRECTION = 5
    KERNEL = 6
    PARALLEL = 7
    BODY = 8
    VALUE = 9
    IN_REGION = 10
    REGION = 11
    UNPAIRED = 12
    PARTY = 13
    COMMUNICATOR = 14
    ON_GPU_COMMUNICATOR = 15
    GPU_COMMUNICATOR = 16
    UNREAD = 17


@enum("WITH")
class With(IntEnum):
    """The lower half of a party, where that is no world rank."""

    UNKNOWN = -1
    ANY = -2
    ALL = -3
    NOBODY = -4


@enum("DESCRIBED")
class Described(IntEnum):
    """The bits of `Description.flags`."""

    CONTEXT = 0x1
    INTER = 0x2


@enum("REQUEST")
class RequestState(IntEnum):
    """What the probes last saw of a request."""

    ENDED = 0
    STARTED = 1
    PERSISTENT = 2


@enum("ALERT")
class AlertKind(IntEnum):
    """What the probes tell user space at once."""

    BUDGET = 0
    BYSTANDER = 1
    PARALLEL = 2


@enum("NAME")
class NameKind(IntEnum):
    """What a region's name is, in the bits of NAME_KIND."""

    TEXT = 0x2000000000000000
    ADDRESS = 0x4000000000000000
    HANDLE = 0x6000000000000000
    EVENT = 0x8000000000000000
    EPOCH = 0xA000000000000000
    SITE = 0xC000000000000000


@enum("FAMILY")
class MpiFamily(IntEnum):
    """The MPI libraries whose handles the reader understands."""

    UNKNOWN = 0
    OPEN_MPI = 1
    MPICH = 2
