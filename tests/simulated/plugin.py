"""What `--device=emulated` adds to a run on a device: the device, and what it cannot run."""

from fnmatch import fnmatchcase

from support.device_run import keep

from simulated import device

#: Tests that take a device but cannot run on this one. A GPU runs all of them.
NOT_RUN = {
    "*::test_a_side_stream_*": "a side stream",
    "*::test_a_captured_graph_*": "captured graphs",
    "*::test_the_tensors_device_need_not_*": "a second GPU",
    "*::test_more_batch_items_than_*": "70,000 batch items, which would take a minute",
    "*::test_long_enough_to_be_split_into_jobs*": "the lengths at which the CPU splits its work",
    "*/test_full_load.py::*": "launches that fill a GPU",
    "*/test_large.py::*": "tensors of more than 2**31 elements, which would take hours",
    "*transformer_encoder[[]*-True-[ni]*": "nested tensors, for which torch has no kernels here",
}


def pytest_configure():
    device.install()
    # torch's check refuses other devices. The CPU's run makes it, on the same registrations.
    from torch.testing._internal.optests import generate_tests

    generate_tests.ALL_TEST_UTILS["test_autograd_registration"] = lambda *_, **__: None


def pytest_collection_modifyitems(config, items):
    keep(config, items, lambda item: not any(fnmatchcase(item.nodeid, x) for x in NOT_RUN))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("The CUDA kernels were simulated, not run on a GPU.")
    for what in [*NOT_RUN.values(), "opcheck's test of how autograd is registered"]:
        terminalreporter.write_line(f"NOT RUN: {what}")
