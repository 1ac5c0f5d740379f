"""Every opcode that the simulator knows, and the function of native/ that executes it."""

import functools
import re
from collections.abc import Callable

from longattn.compiler.simulator import arithmetic
from longattn.compiler.simulator.arithmetic import FLOAT, INTEGER, Form, cpp_type, function

_SHARED = r"\.shared(?:::cta)?"
_ORDER = r"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:\.(?:cta|gpu|sys))?"
_BARRIER = r"(bar|barrier)(?:\.cta)?"
_HINT = r"weak|nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+"
_STRONG = r"volatile|relaxed|acquire|release|cta|gpu|sys"
#: The parameters of a function lie in local memory, so those of a kernel have generic addresses.
_SPACES = {"global": "global", "const": "global", "local": "local", "param": "generic"}
_SPACES |= {"shared": "shared", "shared::cta": "shared", "": "generic"}
_COMBINATIONS = {
    **{"add": "a + b", "min": "least(a, b)", "max": "most(a, b)"},
    **{"and": "a & b", "or": "a | b", "xor": "a ^ b"},
    **{"exch": "b", "cas": "a == b ? c : a"},
    **{"inc": "a >= b ? 0 : a + 1", "dec": "a == 0 || a > b ? b : a - 1"},
}
_VOTES = {"all": "a == b", "any": "a != 0", "uni": "a == 0 || a == b", "ballot": "a"}
_REDUCTIONS = {"popc": "popc", "and": "all", "or": "any"}


def _transfer(name: str, modifiers: str, count: str | None, kind: str, bits: str) -> Form | None:
    words = [word for word in modifiers.split(".")[1:] if not re.fullmatch(_HINT, word)]
    spaces = [word for word in words if not re.fullmatch(_STRONG, word)]
    if (space := _SPACES.get(".".join(spaces))) is None:
        return None
    options = f"Space::{space}, {'s' if kind == 's' else 'u'}{bits}, {count or 1}"
    flags = "0" if words == spaces else "kAtomic"
    return Form(f"{'store' if name == 'st' else 'load'}<{options}>(x, {flags});")


def _atomic(name: str, modifiers: str, kind: str) -> Form | None:
    words = [word for word in modifiers.split(".")[1:] if not re.fullmatch(_STRONG, word)]
    match [word for word in words if word not in ("noftz", "acq_rel")]:
        case [*spaces, how] if how in _COMBINATIONS and ".".join(spaces) in _SPACES:
            if "f" in kind and how != "add":
                return None
            types = f"{cpp_type(kind)}, {cpp_type(kind) if how == 'cas' else 'void'}"
            options = f"Space::{_SPACES['.'.join(spaces)]}, {types}, {int(name == 'atom')}"
            return Form(f"atomic<{options}>(x, {function(_COMBINATIONS[how], kind)});")
    return None


def _barrier(name: str, action: str, reduction: str | None, aligned: str | None) -> Form:
    flags = f"{int(name == 'bar' or bool(aligned))}, {int(action != 'arrive')}"
    how = _REDUCTIONS.get(reduction or "", "none")
    return Form(f"block_barrier(x, {flags}, Reduction::{how});", "barrier")


def _matrices(name: str, count: str, transposed: str | None) -> Form:
    options = f"{count}, {int(bool(transposed))}, {int(name == 'st')}"
    return Form(f"move_matrices<{options}>(x);", "warp")


def _vote(how: str, kind: str) -> Form:
    return Form(f"vote<{cpp_type(kind)}>(x, {function(_VOTES[how])});", "members")


def _reduce(how: str, kind: str) -> Form:
    return Form(f"reduce<{cpp_type(kind)}>(x, {function(_COMBINATIONS[how])});", "members")


#: A pattern, and either a form whose code takes its groups or a function of them.
_FORMS: dict[str, Form | Callable[..., Form | None]] = {
    r"bra(?:\.uni)?": Form("", "branch"),
    r"ret|exit": Form("", "exit"),
    r"trap": Form('x.each([](int) {{ fail("the kernel trapped"); }});'),
    # The assembler's names for a `mov` to or from a vector.
    r"(pack|unpack)\.(\d+)\.(\d+)": Form("{0}<u{1}, u{2}>(x);"),
    r"(ldu?|st)((?:\.[\w:]+)*?)(?:\.v([24]))?\.([bsuf])(8|16|32|64)": _transfer,
    rf"(atom|red)((?:\.[\w:]+)+)\.({INTEGER}|b16|b32|b64|{FLOAT})": _atomic,
    rf"cp\.async\.c[ag]{_SHARED}\.global(?:\.L2::\d+B)?": Form("copy_async(x);"),
    r"cp\.async\.commit_group": Form("commit_copies(x);"),
    r"cp\.async\.wait_group": Form("wait_for_copies(x, x.uniform(0));"),
    r"cp\.async\.wait_all": Form("commit_copies(x), wait_for_copies(x, 0);"),
    r"(?:membar|fence|prefetchu?|nanosleep)\.[\w.:]+": Form(""),
    # Across a warp.
    r"activemask\.b32": Form("x.set_all<u32>(0, [&](int) {{ return x.active; }});", "converge"),
    r"shfl\.sync\.(up|down|bfly|idx)\.b32": Form("shuffle<Shuffle::{0}>(x);", "members"),
    r"vote\.sync\.(all|any|uni|ballot)\.(pred|b32)": _vote,
    r"redux\.sync\.(add|min|max|and|or|xor)\.([sub]32)": _reduce,
    r"elect\.sync": Form("elect(x);", "members"),
    # Barriers.
    r"bar\.warp\.sync": Form("warp_barrier(x);", "members"),
    rf"{_BARRIER}\.(sync|arrive|red)(?:\.(popc|and|or))?(\.aligned)?(?:\.u32|\.pred)?": _barrier,
    rf"mbarrier\.init{_SHARED}\.b64": Form("init_mbarrier(x);"),
    rf"mbarrier\.inval{_SHARED}\.b64": Form("invalidate_mbarrier(x);"),
    rf"mbarrier\.arrive{_ORDER}{_SHARED}\.b64": Form("arrive_at_mbarrier(x, false);"),
    rf"mbarrier\.arrive\.expect_tx{_ORDER}{_SHARED}\.b64": Form("arrive_at_mbarrier(x, true);"),
    rf"mbarrier\.(?:try|test)_wait(?:\.parity)?{_ORDER}{_SHARED}\.b64": Form(
        "poll_mbarrier(x);", "poll"
    ),
    # Tensor cores.
    rf"(ld|st)matrix\.sync\.aligned\.m8n8\.x([124])(\.trans)?{_SHARED}\.b16": _matrices,
    r"mma\.sync\.aligned\.m16n8k(8|16)\.row\.col\.f32\.(b?f16)\.\2\.f32": Form(
        "mma<{1}, {0}>(x);", "warp"
    ),
    r"mma\.sync\.aligned\.m16n8k(4|8)\.row\.col\.f32\.tf32\.tf32\.f32": Form(
        "mma<tf32, {0}>(x);", "warp"
    ),
    # Hopper.
    r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.(b?f16)\.\2": Form(
        "wgmma<{1}, {0}>(x);", "warp"
    ),
    r"wgmma\.fence\.sync\.aligned": Form("", "warp"),
    r"wgmma\.commit_group\.sync\.aligned": Form("++products[x.warp.index].committed;", "warp"),
    r"wgmma\.wait_group\.sync\.aligned": Form("wait_for_products(x);", "warp"),
    r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32": Form("", "warp"),
    r"cp\.async\.bulk\.tensor\.([1-5])d\.shared::(?:cta|cluster)\.global(?:\.tile)?"
    r"\.mbarrier::complete_tx::bytes(?:\.L2::cache_hint)?": Form("load_box<{0}>(x);"),
    r"cp\.async\.bulk\.tensor\.([1-5])d\.global\.shared::cta(?:\.tile)?\.bulk_group": Form(
        "store_box<{0}>(x);"
    ),
    r"cp\.async\.bulk\.commit_group": Form("commit_box_stores(x);"),
    r"cp\.async\.bulk\.wait_group(?:\.read)?": Form("wait_for_box_stores(x);"),
}


@functools.cache
def describe(opcode: str) -> Form | None:
    """Return how an opcode is executed, or None if the simulator does not know it."""
    for pattern, form in _FORMS.items():
        if match := re.fullmatch(pattern, opcode):
            if callable(form):
                return form(*match.groups())
            return form._replace(code=form.code.format(*match.groups()))
    return arithmetic.describe(opcode)
