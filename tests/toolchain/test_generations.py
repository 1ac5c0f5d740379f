"""A row of `GENERATIONS` is all that a GPU needs for kernels of its own."""

import pytest

from longattn._spec.generations import GENERATIONS, Generation
from longattn.compiler.build import sources
from longattn.compiler.build.cache import Cache
from longattn.compiler.build.cuda import audit, target
from longattn.compiler.build.errors import BuildError
from longattn.compiler.kernels import cuda_catalogue

NEW = Generation("LONGATTN_NEW", (12, 0), "HMMA", 99 * 1024, sizes=(32,))
FORWARD = "tiled_forward_bfloat16_32_sm_120a"


@pytest.fixture(autouse=True)
def row(monkeypatch):
    monkeypatch.setitem(GENERATIONS, NEW.architecture, NEW)


def test_its_kernels_are_built_for_it_alone_and_audited(monkeypatch):
    own = {x.name: x for x in cuda_catalogue.kernels() if x.name.endswith("sm_120a")}
    assert len(own) == 6
    cuda, kernel, folder = target.Cuda.find(), own[FORWARD], Cache.default().folder
    code, toolkit = (
        cuda.compile(kernel, sources.load_generator(kernel.generator), folder),
        cuda.setup.toolkit,
    )
    cuda.link({FORWARD: code}, folder)
    listing = audit.dump("-res-usage", code, toolkit)
    assert [name for name, _ in audit.sections(listing, "elf")] == ["sm_120a"]
    monkeypatch.setitem(GENERATIONS, NEW.architecture, NEW._replace(product="HGMMA"))
    with pytest.raises(BuildError, match="no HGMMA instruction for sm_120a"):
        audit.check_kernel(FORWARD, code, toolkit)
