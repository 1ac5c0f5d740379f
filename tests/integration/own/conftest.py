import os
import shutil
from pathlib import Path

import pytest
from support import children
from support.project import CHECKOUT

from longattn.compiler.build.cache import Cache


@pytest.fixture(scope="session")
def python():
    """Run Python in a folder, with the shared cache."""
    variables = {"LONGATTN_CACHE": str(Cache.default().folder)}
    variables["PYTHONPATH"] = os.pathsep.join([str(CHECKOUT), str(children.TESTS)])
    return lambda folder, *arguments, **options: children.run_python(
        *arguments, cwd=folder, **variables | options
    )


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A folder outside the checkout, with the example project and the kernel files beside this."""
    folder = tmp_path_factory.mktemp("project") / "my project"
    leftovers = shutil.ignore_patterns("_kernels", "build", "__pycache__")
    shutil.copytree(CHECKOUT / "examples" / "own_kernels", folder, ignore=leftovers)
    for name in ("variety", "scheduled", "faulty"):
        shutil.copy(Path(__file__).with_name(f"{name}.py"), folder)
    return folder
