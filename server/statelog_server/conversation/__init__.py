"""An agent's records as a conversation. Only paging.py does I/O.

A record tells of the same thing in two ways: its calls say what was done, and the state's messages say what
a model sees. Either may be missing, or come a few records late. utterances.py reads one message of any shape,
dialogue.py pairs messages with calls, storyline.py goes through the records, and showing.py makes the JSON.
"""
