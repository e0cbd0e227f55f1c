"""A Conformer transducer for speech recognition."""

from seqtrain.models.transducer.model import Transducer

__all__ = ["Transducer"]
