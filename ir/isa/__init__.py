"""The instructions. Each is one AscendC call, with its spelling, pipe, legality and meaning."""
