from enum import IntEnum

class Shape(IntEnum):
    CHAIN = 0
    LEVELS = 1
    TREE = 2
