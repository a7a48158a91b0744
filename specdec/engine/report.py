"""The sizes that an engine chose, in words."""

from specdec.engine.options import Options
from specdec.engine.sizes import Sizes


def described(sizes: Sizes, options: Options) -> list[str]:
    lines, mesh = [f"drafts: {sizes.draft_tokens} a round"], options.layout.mesh
    lines += [] if mesh is None else [f"mesh: {dict(mesh.shape)}"]
    if (rows := sizes.shards * sizes.rows) < options.batch_size:
        lines.append(f"batch: {rows}, since memory_budget holds no more recurrent states")
    pool = f"{sizes.shards * sizes.pages} pages of {sizes.page_tokens} tokens"
    shared = len(sizes.pools[0].serves) > 1
    sharing = "shared with the drafter" if shared else "and as many for the drafter"
    lines.append(f"cache: {pool}, {sharing}")
    return lines + [
        f"  and {sizes.shards * pages} for the layers that look back {retention.reads}"
        for retention, _, _, pages in sizes.pools
        if retention.reads
    ]
