"""Audio in, and transcripts out: files, the features that a speech model reads, segments and subtitles."""
