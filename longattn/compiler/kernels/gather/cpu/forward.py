"""The forward pass of gather attention: each query walks its list of keys."""

from longattn._spec.signatures.attention import CPU_GATHER_FORWARD, TOP, TOTAL
from longattn.compiler import ir
from longattn.compiler.cpu.program import Array, Workspace
from longattn.compiler.ir import Declared, Expr, let, loop, when
from longattn.compiler.isa.vectors import Vectors, generator
from longattn.compiler.kernels.cpu_scoring import CpuScoring
from longattn.compiler.kernels.gather.cpu.neighbours import Neighbours, prefetch_own
from longattn.compiler.kernels.gather.cpu.zones import Party, Zones, in_zones
from longattn.compiler.scoring import Bias


@generator(CPU_GATHER_FORWARD)
def generate(a: Declared, v: Vectors, heads: int, zone: int, **tile: int) -> None:
    """Write `out` and `lse`. `heads` query heads of one unit read each key once."""
    s = CpuScoring(a, v)
    bundles, units = let(ir.steps(a.fold, heads)), let(ir.div(a.heads, a.fold))

    def run(zones: Zones) -> None:
        with zones.tasks(units * bundles, a.queries, zones.run) as (batch, bundle, tokens):
            unit, bundle = ir.unravel(bundle, bundles)
            shared, space = (batch, let(ir.div(unit * a.fold, s.group))), Workspace()
            # Spare members of a unit's last bundle repeat its last head.
            places = (ir.minimum(bundle * heads + n, a.fold - 1) for n in range(heads))
            members = [let(unit * a.fold + place) for place in places]
            keys = Neighbours(space, zones, heads=heads, **tile)
            lists = s.of_head(a.lists, batch, members[0])
            with zones.parties(space, tokens, 3 * heads) as party:
                _attend(keys, party, lists, shared, members)

    row_bytes = (a.size + a.value_size) * a.key.item_bytes
    in_zones(s, zone, (a.queries, a.keys), row_bytes, run)


def _attend(
    keys: Neighbours, party: Party, lists: Array, shared: tuple[Expr, Expr], heads: list[Expr]
) -> None:
    """Compute a party's results for some heads with the same (batch, key head)."""
    v, s, batch = keys.v, keys.scoring, shared[0]
    scores, (key_rows, value_rows) = [keys.array() for _ in heads], s.key_rows(*shared)

    def scratch(i: Expr) -> tuple[list[Array], ...]:
        """Return each head's query, sums and softmax."""
        rows = party.rows(i)
        return rows[::3], rows[1::3], [x.view(0, (2, v.lanes), (v.lanes, 1)) for x in rows[2::3]]

    with loop(*party.tokens) as i:
        for head, query, sums, softmax in zip(heads, *scratch(i), strict=True):
            top, total = s.start((batch, head, i))
            v.store_tile(softmax, [[v.splat(top)], [v.splat(total * (1 / v.lanes))]])
            v.read_row(query, s.a.query.at(batch, head, i))
            v.fill_row(sums, s.a.value_size)
            with when(s.resumes):
                v.read_row(sums, s.a.carried_sums.at(batch, head, i))
            prefetch_own((batch, head, i), s.a.query, s.a.out)
        keys.prefetch_next_head(shared, i)
    with keys.of_queries(party, lists, (batch, heads[0])) as i:
        queries, all_sums, softmaxes = scratch(i)
        keys.dots(scores, queries, key_rows)
        decays = []
        for head, row, softmax in zip(heads, scores, softmaxes, strict=True):
            with when(s.biased):
                keys.fetch_biases(Bias(s, (batch, head, i)).of)
            decays.append(keys.weigh(row, softmax))
        with when(s.dropping), v.each(keys.count) as t:
            pair = ir.cast(i, "int32"), v.load(keys.positions, t)
            for head, row in zip(heads, scores, strict=True):
                v.store(row, t, v.load(row, t) * s.kept(s.dropout(batch, head), *pair))
        keys.combine(all_sums, scores, value_rows, decays)
    with loop(*party.tokens) as i:
        for head, _, sums, softmax in zip(heads, *scratch(i), strict=True):
            total = v.sum(v.load(softmax, (TOTAL, 0)))
            s.finish_row((batch, head, i), sums, softmax[TOP, 0], total)
