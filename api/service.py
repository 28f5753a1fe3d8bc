"""The parts of one API process, which the routes and the chores share."""

import asyncio
from urllib.parse import quote

from fastapi import Request

from inkmill.api.erasing import Eraser
from inkmill.api.http.auth import Authenticator
from inkmill.api.http.links import events_path, job_link
from inkmill.api.jobs import Jobs
from inkmill.api.loras import open_loras
from inkmill.api.models import Models
from inkmill.api.outbound import Outbound
from inkmill.api.pairing import Pairing
from inkmill.api.submit.dependents import Dependents
from inkmill.api.submit.fetch import Fetcher
from inkmill.api.submit.planning import Planner
from inkmill.api.submit.submission import Submissions
from inkmill.api.views import JobView, OutputView, view_job
from inkmill.infra.accounts.api_keys import Keyring
from inkmill.infra.accounts.journal import Journal
from inkmill.infra.accounts.loras import KeptLoras
from inkmill.infra.accounts.storage import Storage
from inkmill.infra.accounts.uploads import Uploads
from inkmill.infra.accounts.voices import Voices
from inkmill.infra.errors import NotFound
from inkmill.infra.queue.fleet import Fleet
from inkmill.infra.queue.groups import Groups
from inkmill.infra.queue.job import Job, Output
from inkmill.infra.queue.jobs import JobQueue
from inkmill.infra.redis.database import Database
from inkmill.infra.settings import Settings
from inkmill.infra.store import Store
from inkmill.infra.store.destinations import Destinations
from inkmill.infra.store.links import LinkSigner


class Service:
    def __init__(
        self,
        models: Models,
        database: Database,
        store: Store,
        links: LinkSigner,
        authenticator: Authenticator,
        outbound: Outbound,
        settings: Settings,
    ) -> None:
        self.models = models
        self.outbound = outbound
        self.database = database
        self.store = store
        self.links = links
        self.authenticator = authenticator
        self.settings = settings
        self.queue = JobQueue(database, settings)
        self.fleet = Fleet(database, settings)
        self.jobs = Jobs(self.queue)
        self.keyring = Keyring(database)
        self.loras = open_loras(settings) if settings.loras else None
        self.groups = Groups(database)
        self.storage = Storage(database, store)
        self.kept_loras = KeptLoras(store, self.storage)
        self.uploads = Uploads(database, store)
        self.voices = Voices(database, store)
        self.pairing = Pairing(database, store, self.queue, settings)
        planner = Planner(settings)
        fetcher = Fetcher(self.queue, store, self.uploads, self.voices, outbound, settings)
        self.submissions = Submissions(
            self.models, fetcher, planner, outbound, self.pairing, self.queue, self.groups, store, settings
        )
        self.dependents = Dependents(self.queue, store, planner, self.models)
        self.journal = Journal(database, store, self.queue)
        destinations = Destinations(database, store, self.queue)
        self.eraser = Eraser(
            self.queue,
            self.dependents,
            self.groups,
            self.uploads,
            self.voices,
            self.kept_loras,
            destinations,
            store,
            self.journal,
            database,
        )

    async def read(self, output: Output) -> bytes:
        if (data := await asyncio.to_thread(self.store.get, output.key)) is None:
            raise NotFound("The job's outputs have expired.", code="output_expired")
        return data

    def view(self, job: Job, base_url: str) -> JobView:
        def view_output(output: Output) -> OutputView:
            key = job.placed[output.index] if job.placed else output.key
            fields = output.details | output.model_dump(exclude={"index", "details"})
            fields |= {"key": self.store.full_key(key), "url": self._url(job, output, base_url)}
            return OutputView.model_validate(
                fields if output.width else fields | {"width": None, "height": None}
            )

        events_url = job_link(self.links, job, base_url, events_path(job.id), steady=True)
        return view_job(job, view_output, events_url, self.models.failed)

    def _url(self, job: Job, output: Output, base_url: str) -> str | None:
        """A later job may replace a destination, so a signed link leads there only as a last resort."""
        own_key = None if job.files_expired else output.key
        is_placed = job.placed and output.index not in job.displaced
        placed_key = job.placed[output.index] if is_placed else None
        if self.settings.cdn_url and (key := placed_key or own_key):
            return f"{self.settings.cdn_url}/{quote(self.store.full_key(key))}"
        key = own_key or placed_key
        return self.store.link(key, base_url) if key else None


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
