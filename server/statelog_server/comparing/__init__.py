"""Two runs side by side. Only reading.py does I/O.

calls.py takes the calls out of a conversation, incidentals.py hides the ids and times in them, alignment.py
lines them up, and showing.py makes the answer.
"""
