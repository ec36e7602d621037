"""The second output of the primitive "recurrence", which its converter and its kernel agree on."""

# Its rows are the state. Two take the hidden state in turns, so that
# the first holds it at the end. CARRIED is an LSTM's cell, or a GRU's update gate between its
# phases. FACTOR is what is multiplied with the weights where that is not the hidden state.
HIDDEN, CARRIED, FACTOR, STATE_ROWS = 0, 2, 3, 4
