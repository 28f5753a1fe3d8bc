"""The name of every Redis key and channel. The Lua scripts get the same table, as `key.job(id)` and so on."""

from enum import Enum

from rq import Queue, Worker, registry, worker_registration
from rq.job import Job

FORMAT = 1  # of everything stored in Redis, the store and the data folder


class Key(Enum):
    # RQ's own. A queue is named MODEL:PRIORITY.
    JOB = Job.redis_job_namespace_prefix + "%s"
    QUEUE = Queue.redis_queue_namespace_prefix + "%s"
    QUEUES = Queue.redis_queues_keys
    STARTED = registry.StartedJobRegistry.key_template.format("%s")
    FINISHED = registry.FinishedJobRegistry.key_template.format("%s")
    FAILED = registry.FailedJobRegistry.key_template.format("%s")
    CANCELED = registry.CanceledJobRegistry.key_template.format("%s")
    WORKER = Worker.redis_worker_namespace_prefix + "%s"
    WORKERS = worker_registration.REDIS_WORKER_KEYS
    QUEUE_WORKERS = worker_registration.WORKERS_BY_QUEUE_KEY

    # Sorted sets of job ids. A level is MODEL:PRIORITY, and a scope is an owner or OWNER/GROUP.
    LINE = "inkmill:line:%s"  # a copy of RQ's queue, oldest first, by running total of cost
    OWNER_LINE = "inkmill:owner_line:%s:%s"  # one owner's part of a level, by running total of weight
    OWNED = "inkmill:owned:%s:%s"  # a scope's jobs of one status, or `any` or `open`, by serial number
    LEASES = "inkmill:leases"  # by when the lease ends
    UNBEGUN = "inkmill:unbegun:%s"  # a level's jobs that workers hold in reserve, by when they should begin
    DEADLINES = "inkmill:deadlines"
    ENDED_PARENTS = "inkmill:ended_parents"  # ended jobs that others wait for, by when an API should look
    OWED = "inkmill:lane:%s"  # the webhooks owed to one receiver, by when they are due
    RETAINED = "inkmill:retained:%s"  # `records`, `files`, `groups` or `uploads`, by when their time began

    # Other sorted sets.
    TURNS = "inkmill:turns:%s"  # the owners that wait at a level, by their next turn
    SPENT = "inkmill:spent:%s"  # the owners ahead of a level's fair clock, by the weight that they have had
    RECEIVERS = "inkmill:lanes"  # the receivers of jobs' webhooks, by when their next one is due
    GROUP_RECEIVERS = "inkmill:group_receivers"  # the same for groups' webhooks
    ALIVE = "inkmill:alive"  # "WORKER MODEL", by when its report goes stale
    READY = "inkmill:ready:%s"  # a model's workers that take jobs, by when their report goes stale
    CAPABLE = "inkmill:capable:%s:%s"  # the same, for the workers that have one capability
    WILLING = "inkmill:willing:%s"  # the workers that asked for a job in vain, by when they could begin one
    STAGED = "inkmill:staged:%s"  # the files that may be moved to one destination, by when they were noted
    GAPS = "inkmill:gaps"  # the start of each span of time that this Redis did not see, by its end

    # Sets.
    SPECIAL_QUEUES = "inkmill:special_queues:%s"  # a level's queues of jobs with needs: LEVEL:NEED+NEED
    CAPABILITIES = "inkmill:capabilities:%s"  # all that a model's workers have ever reported
    DEPENDENTS = "inkmill:dependents:%s"  # the jobs that wait for one job
    OWNED_GROUPS = "inkmill:owned_groups:%s"  # the names of an owner's groups
    USAGE_OWNERS = "inkmill:usage_owners:%s"  # the owners that have usage in a month

    # Hashes.
    LOAD = "inkmill:load:%s"  # a model's backlog, arrivals and measured pace
    OWNER_WEIGHTS = "inkmill:owner_weights:%s"  # owner -> the weight that it has waiting at a level
    BALANCES = "inkmill:balances:%s"  # owner -> the weight that its jobs there took beyond their cost
    FAIR_CLOCKS = "inkmill:fair_clocks"  # level -> the turn at which its latest job began
    CLAIM = "inkmill:claim:%s"  # a token's job and GPU time, for a while after its last use
    GROUP = "inkmill:group:%s"
    AWAITED = "inkmill:awaited"  # open job -> the scope of its group, or nothing if only jobs wait for it
    CAUGHT_UP = "inkmill:caught_up"  # queue -> how far its line has been checked for jobs without a turn
    UPLOADS = "inkmill:uploads:%s"  # an owner's uploaded files, by id
    USAGE = "inkmill:usage:%s:%s"  # an owner's month: "DATE MEASURE MODEL" -> the amount
    TOTALS = "inkmill:totals:%s"  # a model's counters, for metrics
    CARDS = "inkmill:cards"  # model name -> what its latest worker measured
    API_KEYS = "inkmill:keys"
    RATE = "inkmill:rate:%s"  # an owner's token bucket for jobs
    UPLOAD_RATE = "inkmill:file_rate:%s"  # an owner's token bucket for uploads
    INSTALLATION = "inkmill:installation"  # its id, the format, secrets and the serial number

    # Lists.
    AUDIO = "inkmill:audio:%s:%s"  # the chunks that one claim on a job has made, while that claim stands

    # Strings that expire.
    PREVIEW = "inkmill:preview:%s"
    CHORE = "inkmill:turn:%s"  # held by the process that does a chore this time
    RECEIPT = "inkmill:receipt:%s"  # what one call of a script did, in case it is sent again

    # Channels.
    CHANGES = "inkmill:changes"  # ids of jobs that started, ended, or moved while watched
    WEBHOOKS = "inkmill:webhooks"  # one is due
    BARRIER = "inkmill:barrier"  # nobody listens: it gives the replicas something to acknowledge
    PARENT_NEWS = "inkmill:news:parents"  # a job has ended that others wait for
    MODEL_NEWS = "inkmill:news:model:%s"  # "queued"
    WORKER_NEWS = "inkmill:news:worker:%s"  # "queued", "watched", or the id of a job that it must drop

    def __call__(self, *parts: str) -> str:
        return str(self.value % parts)


def scope(owner: str, group: str | None) -> str:
    """The name under which jobs are indexed: an owner's, or that of one of its groups."""
    return owner if group is None else f"{owner}/{group}"


def as_lua() -> str:
    entries = (
        f"{key.name.lower()} = function(...) return string.format('{key.value}', ...) end" for key in Key
    )
    return f"local FORMAT, key = {FORMAT}, {{{', '.join(entries)}}}"
