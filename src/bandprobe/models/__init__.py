"""The boundary where models come in, and the small networks that bandprobe trains itself."""
