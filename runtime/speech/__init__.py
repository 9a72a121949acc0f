"""Speech to text: from audio files to timed transcripts, one window of a Whisper model at a time."""
