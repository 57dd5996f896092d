"""Writes the Python 2 samples: `python2.7 write_python2.py FOLDER`. See README.md."""

import collections
import os
import sys

import cPickle
import numpy as np


class Classic:
    pass


os.makedirs(sys.argv[1])
classic = Classic()
classic.bias = np.float32(1.5)
tree = {
    "weights": np.arange(1200, dtype="f4").reshape(40, 30),
    "ordered": collections.OrderedDict([("b", 1), ("a", 2**70)]),
    "classic": classic,
    "flag": True,
}
for protocol in range(3):
    with open(os.path.join(sys.argv[1], "protocol" + str(protocol) + ".pkl"), "wb") as file:
        cPickle.dump(tree, file, protocol)
