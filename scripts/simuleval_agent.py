"""A SimulEval agent for a seqtrain translator.

simuleval --agent scripts/simuleval_agent.py --checkpoint runs/translate_multi30k --source test.de --target test.en
"""

from argparse import ArgumentParser, Namespace

from simuleval.agents import TextToTextAgent
from simuleval.agents.actions import Action, ReadAction, WriteAction
from simuleval.utils import entrypoint

import seqtrain


@entrypoint
class SeqtrainAgent(TextToTextAgent):
    def __init__(self, args: Namespace) -> None:
        decoding = {} if args.threshold is None else {"threshold": args.threshold}
        self.translator = seqtrain.load(args.checkpoint, device=args.device, **decoding)
        super().__init__(args)

    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        parser.add_argument("--checkpoint", required=True, help="a run directory or a checkpoint file")
        parser.add_argument("--threshold", type=float, help="replaces the run's decoding.threshold")

    def reset(self) -> None:
        super().reset()
        self.stream, self.words_fed = self.translator.stream(), 0

    def policy(self) -> Action:
        # SimulEval sends another word after every action, so each must write all that it can.
        words = self.stream.feed(" ".join(self.states.source[self.words_fed :]))
        self.words_fed = len(self.states.source)
        if self.states.source_finished:
            return WriteAction(" ".join(words + self.stream.finish()), finished=True)
        return WriteAction(" ".join(words), finished=False) if words else ReadAction()
