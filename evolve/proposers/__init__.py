"""What fills the queue during a search. To add a proposer, subclass `Proposer` and name it in `PROPOSERS`."""

import logging
import pkgutil

from ..evaluator.protocol import UsageError
from ..search.archive import Archive
from ..search.proposals import Proposer
from ..settings import Settings
from .llm import proposer as llm
from .llm.defaults import NoModel

PROPOSERS = {  # The name that --proposers takes, and the class as MODULE:NAME.
    "llm": "evolve.proposers.llm.proposer:Llm",
    "tuner": "evolve.proposers.tuner.proposer:Tuner",
}
log = logging.getLogger("evolve")


def check(settings: Settings) -> None:
    for name in settings.proposers:
        if name not in PROPOSERS:
            raise UsageError(f"--proposers cannot be {name!r}. Give one or more of: {', '.join(PROPOSERS)}.")


def create(archive: Archive, settings: Settings) -> list[Proposer]:
    """Those that the user named, or else the tuner, with the LLM if there is a model to ask."""

    def named(*names: str) -> list[Proposer]:
        return [pkgutil.resolve_name(PROPOSERS[name])(archive, settings) for name in names]

    if settings.proposers:
        return named(*settings.proposers)
    if not llm.available(settings):
        log.warning("There is no OPENAI_API_KEY and no --base-url, so the tuner searches alone.")
        return named("tuner")
    try:
        return named("llm", "tuner")
    except NoModel as error:
        log.warning(f"{error} The tuner searches alone.")
        return named("tuner")
