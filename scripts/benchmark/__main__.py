"""Times the ops' public calls, forward plus backward, beside the installed peers. Run `python scripts/benchmark`."""

import argparse
import itertools
from pathlib import Path

import attention
import block_sparse
import embedding_bag
import greedy
import growth
import language_model
import monotonic
import parakeet
import sparse_step
import sweep
import torch
import transducer
import translator
from harness import Ceilings, print_table

TABLES = {
    "rnnt_joint_loss": lambda device, _: transducer.joint_cases(device),
    "rnnt_loss": lambda device, _: transducer.loss_cases(device),
    "tdt": lambda device, _: transducer.tdt_cases(device),
    "rnnt_untuned": lambda device, arguments: transducer.untuned_cases(device, arguments.lengths),
    "monotonic_alignment": lambda device, _: monotonic.alignment_cases(device),
    "lookback_attention": lambda device, _: monotonic.attention_cases(device, None),
    "chunkwise_attention": lambda device, _: monotonic.attention_cases(device, 4),
    "translator_step": lambda device, _: translator.step_cases(device),
    "language_model_step": lambda device, _: language_model.step_cases(device),
    "parakeet_step": lambda device, _: parakeet.step_cases(device),
    "greedy": lambda device, _: greedy.search_cases(device),
    "embedding_bag": lambda device, _: embedding_bag.tuned_cases(device, "uniform"),
    "embedding_bag_zipf": lambda device, _: embedding_bag.tuned_cases(device, "Zipf"),
    "embedding_bag_untuned": lambda device, _: embedding_bag.untuned_cases(device),
    "sparse_step": lambda device, _: sparse_step.step_cases(device),
    **block_sparse.tables(),
    **attention.tables(),
}
SURVEYS = {"sweep": sweep.print_sweep, "growth": growth.print_growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=[*TABLES, *SURVEYS])
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rows", type=int, nargs="+", help="only these rows of each table, counted from 1")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time seqtrain alone")
    parser.add_argument("--profile", action="store_true", help="list the GPU time of each kernel")
    parser.add_argument("--one-thread", action="store_true", help="run the backward pass on the calling thread")
    parser.add_argument("--lengths", type=Path, help="a TSV of real (frames, labels) pairs, under a heading")
    arguments = parser.parse_args()

    device = arguments.device
    torch.autograd.set_multithreading_enabled(not arguments.one_thread)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    ceilings = Ceilings.of(device)
    print(
        f"{name}, torch {torch.__version__}: a copy moves {ceilings.traffic / 1e6:,.0f} GB/s, "
        f"a matrix product runs at {ceilings.operations / 1e9:.3g} TFLOP/s"
    )
    for table in arguments.tables:
        print(f"\n{table}\n")
        if table in SURVEYS:
            SURVEYS[table](device, arguments.rows)
            continue
        torch.manual_seed(0)
        cases = TABLES[table](device, arguments)
        if arguments.rows:
            cases = itertools.compress(cases, (row in arguments.rows for row in range(1, max(arguments.rows) + 1)))
        print_table(cases, device, ceilings, arguments.peers, arguments.profile)


if __name__ == "__main__":
    main()
