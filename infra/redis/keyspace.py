"""The name of every Redis key and channel. The Lua scripts get the same table, as `key.job(id)` and so on."""

from enum import Enum

from rq import Queue, Worker, registry, worker_registration
from rq.job import Job

FORMAT = 2  # of everything stored in Redis, the store and the data folder
EVERYONE = "*"  # as an owner


class Key(Enum):
    # Every release looks here, at the field `format`. All other names are this format's own, so that a
    # process of an earlier one cannot reach them.
    FORMAT = "inkmill:installation"

    # The mirror for `rq info`, which only `_mirror.lua` touches.
    RQ_JOB = Job.redis_job_namespace_prefix + "%s"
    RQ_QUEUE = Queue.redis_queue_namespace_prefix + "%s"
    RQ_QUEUES = Queue.redis_queues_keys
    RQ_STARTED = registry.StartedJobRegistry.key_template.format("%s")
    RQ_FINISHED = registry.FinishedJobRegistry.key_template.format("%s")
    RQ_FAILED = registry.FailedJobRegistry.key_template.format("%s")
    RQ_CANCELED = registry.CanceledJobRegistry.key_template.format("%s")
    RQ_WORKER = Worker.redis_worker_namespace_prefix + "%s"
    RQ_WORKERS = worker_registration.REDIS_WORKER_KEYS
    RQ_QUEUE_WORKERS = worker_registration.WORKERS_BY_QUEUE_KEY

    # Sorted sets of job ids. A level is MODEL:PRIORITY, and a scope is OWNER or OWNER/GROUP.
    # The owner `*` is everyone.
    LINE = "inkmill:2:line:%s"  # the jobs that wait at LEVEL or LEVEL:native, by serial number
    OWNER_LINE = "inkmill:2:owner_line:%s:%s"  # one owner's part of a level, by running total of weight
    OWNED = "inkmill:2:owned:%s:%s"  # a scope's jobs of one status, or `any` or `open`, by serial number
    LEASES = "inkmill:2:leases"  # by when the lease ends
    UNBEGUN = "inkmill:2:unbegun:%s"  # a level's jobs that workers hold in reserve, by when they should begin
    DEADLINES = "inkmill:2:deadlines"
    ENDED_PARENTS = "inkmill:2:ended_parents"  # ended jobs that others wait for, by when an API should look
    OWED = "inkmill:2:owed:%s"  # the webhooks owed to one receiver, by when they are due
    RETAINED = "inkmill:2:retained:%s"  # `records`, `files`, `groups`, `uploads` or `reservations`, by age

    # Other sorted sets.
    TURNS = "inkmill:2:turns:%s"  # the owners that wait at a level, by their next turn
    SPENT = "inkmill:2:spent:%s"  # the owners ahead of a level's fair clock, by the weight that they have had
    RECEIVERS = "inkmill:2:receivers"  # the receivers of webhooks, by when their next one is due
    ALIVE = "inkmill:2:alive"  # "WORKER MODEL", by when its report goes stale
    READY = "inkmill:2:ready:%s"  # a model's workers that take jobs, by when their report goes stale
    READY_NATIVE = "inkmill:2:ready_native:%s"  # those of them that have no upstream
    WILLING = "inkmill:2:willing:%s"  # the workers that asked for a job in vain, by when they could begin one
    STAGED = "inkmill:2:staged:%s"  # the files that may be moved to one destination, by when they were noted
    KEY_ORDER = "inkmill:2:key_order"  # the ids of API keys, by when they were created
    GAPS = "inkmill:2:gaps"  # the start of each span of time that this Redis did not see, by its end

    # Sets.
    DEPENDENTS = "inkmill:2:dependents:%s"  # the jobs that wait for one job
    ERASING = "inkmill:2:erasing:%s"  # the jobs whose files are being deleted at one destination
    OWNED_GROUPS = "inkmill:2:owned_groups:%s"  # the names of an owner's groups
    LABELLED = "inkmill:2:labelled:%s"  # the ids of the API keys that have one label
    UNJOURNALED = "inkmill:2:unjournaled"  # the revoked or rotated keys that the store has yet to hear of
    USAGE_OWNERS = "inkmill:2:usage_owners:%s"  # the owners that have usage in a month

    # Hashes.
    JOB = "inkmill:2:job:%s"
    WORKER = "inkmill:2:worker:%s"  # its report, and when it will be free
    LOAD = "inkmill:2:load:%s"  # a model's backlog, arrivals and measured pace
    OWNER_WEIGHTS = "inkmill:2:owner_weights:%s"  # owner -> the weight that it has waiting at a level
    BALANCES = "inkmill:2:balances:%s"  # owner -> the weight that its jobs there took beyond their cost
    FAIR_CLOCKS = "inkmill:2:fair_clocks"  # level -> the turn at which its latest job began
    CLAIM = "inkmill:2:claim:%s"  # a token's job and GPU time, for a while after its last use
    GROUP = "inkmill:2:group:%s"
    UPLOADS = "inkmill:2:uploads:%s"  # an owner's uploaded files, by id
    VOICES = "inkmill:2:voices:%s"  # an owner's kept voices, by id
    STORED = "inkmill:2:stored:%s"  # an owner's bytes: the totals `files` and `records`, and each thing's own
    HOLDERS = "inkmill:2:holders:%s"  # the output in each of an owner's destinations, while its job is kept
    USAGE = "inkmill:2:usage:%s:%s"  # an owner's month: "DATE MEASURE MODEL" -> the amount
    BOOKED = "inkmill:2:booked:%s"  # model -> the weight of an owner's open jobs
    TOTALS = "inkmill:2:totals:%s"  # a model's counters, for metrics
    CARDS = "inkmill:2:cards"  # model name -> what its latest worker measured
    API_KEYS = "inkmill:2:keys"
    RATE = "inkmill:2:rate:%s"  # an owner's token bucket for jobs
    UPLOAD_RATE = "inkmill:2:upload_rate:%s"  # an owner's token bucket for uploads
    INSTALLATION = "inkmill:2:installation"  # its id, secrets and the serial number

    # Lists.
    AUDIO = "inkmill:2:audio:%s:%s"  # the chunks that one claim on a job has made, while that claim stands

    # Strings that expire.
    PREVIEW = "inkmill:2:preview:%s"
    PINNED = "inkmill:2:pinned:%s"  # the serial number of a job that is erased with its destinations
    CHORE = "inkmill:2:chore:%s"  # held by the process that does a chore this time
    RECEIPT = "inkmill:2:receipt:%s"  # what one call of a script did, in case it is sent again

    # Channels.
    CHANGES = "inkmill:2:changes"  # ids of jobs that started, ended, played, or moved while watched
    WEBHOOKS = "inkmill:2:webhooks"  # one is due
    BARRIER = "inkmill:2:barrier"  # nobody listens: it gives the replicas something to acknowledge
    PARENT_NEWS = "inkmill:2:news:parents"  # a job has ended that others wait for
    MODEL_NEWS = "inkmill:2:news:model:%s"  # "queued"
    WORKER_NEWS = "inkmill:2:news:worker:%s"  # "queued", "watched", or the id of a job that it must drop

    def __call__(self, *parts: str) -> str:
        return str(self.value % parts)


def scope(owner: str, group: str | None) -> str:
    """The name under which jobs are indexed: an owner's, or that of one of its groups."""
    return owner if group is None else f"{owner}/{group}"


def as_lua() -> str:
    """Names are joined, because `string.format` is slower, and a script makes dozens."""
    entries = []
    for key in Key:
        first, *rest = key.value.split("%s")
        parameters = [f"part{number}" for number in range(len(rest))]
        pieces = [repr(first)]
        for parameter, text in zip(parameters, rest, strict=True):
            pieces += [parameter, repr(text)] if text else [parameter]
        entries.append(
            f"{key.name.lower()} = function({', '.join(parameters)}) return {' .. '.join(pieces)} end"
        )
    return f"local FORMAT, key = '{FORMAT}', {{{', '.join(entries)}}}"
