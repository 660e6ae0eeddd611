"""Entry point of the scoring process, which exits after `linger_s` idle seconds or with its parent."""

from contextlib import suppress
from queue import Empty, SimpleQueue

from ...models.common.home import Home
from ...store import Store
from ...tasks.relevance.scoring import PROGRESS_LINE, ScorerCache, ScoringConfig
from ...utils.child_process import exit_with_parent


def main() -> None:
    input_lines = SimpleQueue[str]()
    exit_with_parent(on_line=input_lines.put)
    config = ScoringConfig.model_validate_json(input_lines.get())
    store = Store.open_and_migrate(Home(config.home), config.database_url)
    while config:
        config = _serve_config(store, config, input_lines)


def _serve_config(store: Store, config: ScoringConfig, input_lines: SimpleQueue[str]) -> ScoringConfig | None:
    """Score until a new config arrives, and return it. Return None after `linger_s` idle seconds."""
    scorers = ScorerCache(store, config.modules, config.zone, use_labels=config.use_labels)
    while True:
        if did_work := scorers.process_pending():
            print(PROGRESS_LINE, flush=True)
        try:
            line = input_lines.get(timeout=0 if did_work else config.linger_s)
        except Empty:
            if did_work:
                continue
            return None
        with suppress(Empty):
            while not line:
                line = input_lines.get_nowait()
        if line:
            return ScoringConfig.model_validate_json(line)


if __name__ == "__main__":
    main()
