"""Each test runs in a new interpreter, because a module is imported only once."""

import subprocess
import sys

import pytest

CONCURRENT_FIRST_USE = """
import sys
from concurrent.futures import ThreadPoolExecutor
import prefect_pulse.blocks.brain.{sdk}_api

def load_resource(_):
    import {sdk}
    return {sdk}.{client}(api_key="unused").{resource}.create

sys.setswitchinterval(1e-5)
assert all(ThreadPoolExecutor(8).map(load_resource, range(8)))
print(sum(name.startswith("{sdk}.") for name in sys.modules))
"""


def run_python(code, cwd=None):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_only_named_packages_load_at_first_use(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/__init__.py").write_text("import eager\nfrom deferred.module import VALUE")
    (tmp_path / "deferred").mkdir()
    (tmp_path / "deferred/module.py").write_text("print('deferred'); VALUE = 7")
    (tmp_path / "eager.py").write_text("print('eager')")
    code = (
        "from prefect_pulse.utils.deferred_imports import defer_imports\n"
        "defer_imports('library', 'deferred')\n"
        "import library; print('imported'); print(library.VALUE)"
    )
    assert run_python(code, tmp_path) == ["eager", "imported", "deferred", "7"]


@pytest.mark.parametrize(
    ("sdk", "client", "resource"),
    [("anthropic", "Anthropic", "messages"), ("openai", "OpenAI", "chat.completions")],
)
def test_llm_sdk_loads_few_modules_from_concurrent_threads(sdk, client, resource):
    [module_count] = run_python(CONCURRENT_FIRST_USE.format(sdk=sdk, client=client, resource=resource))
    assert int(module_count) < 600
