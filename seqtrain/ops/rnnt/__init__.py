"""The transducer (RNN-T and TDT) losses and alignments."""
