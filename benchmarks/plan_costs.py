"""What each shipped plan would cost on the GPU of the TFS-ViT paper.

    python benchmarks/plan_costs.py

A plan's dry-run estimate on this machine is scaled by that of one run whose time the paper gives.
"""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import afield
from afield.studies.sweep.plan import shipped_plans

PAPERS_RUN = 'data = "pacs"\nholdout = "sketch"\n[settings]\nrecipe = "tfs-vit"\n'
PAPERS_HOURS = 0.37

if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The data sets need not be downloaded.
    with TemporaryDirectory() as folder:
        (plan := Path(folder, "plan.toml")).write_text(PAPERS_RUN)
        unit = min(afield.sweep(plan, dry_run=True).seconds for _ in range(2))
    for name in shipped_plans():
        found = afield.sweep(name, dry_run=True)
        hours = PAPERS_HOURS * found.seconds / unit
        print(f"{name}: {found.runs:,} runs, {hours:,.0f} GPU hours", flush=True)
