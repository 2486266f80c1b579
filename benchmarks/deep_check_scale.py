"""Time and memory of the deep checks' searches on made-up thumbnails and features.

    python benchmarks/deep_check_scale.py [IMAGES [--split]]

One image in a hundred has a cropped copy. The backbone's own time is not included.
With --split the search uses no features, as the one before a split does.
"""

import resource
import sys
import time

import numpy as np
from PIL import Image

from afield.audit.labels import suspect_labels
from afield.data.similarity.fingerprints import fingerprints_of, thumbnail
from afield.data.similarity.groups import near_duplicate_pairs
from afield.data.similarity.near_duplicates import aligned_pairs, turned_pairs

count = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
rng, copies = np.random.default_rng(0), count // 100
labels = np.arange(count) % 10
features = rng.standard_normal((count, 768), np.float32)
features[np.arange(count), labels] += 6
features[-copies:] = features[:copies] + 0.3 * rng.standard_normal((copies, 768), np.float32)
scenes = rng.integers(0, 256, (count, 10, 10), np.uint8)
thumbnails = np.stack([thumbnail(Image.fromarray(scene)) for scene in scenes])
for place in range(copies):
    crop = Image.fromarray(thumbnails[place]).crop((2, 0, 47, 45))
    thumbnails[count - copies + place] = thumbnail(crop)

began = time.process_time()
digests = np.arange(1, count + 1) << 16
aligned = aligned_pairs(thumbnails, digests, None if "--split" in sys.argv else features)
fingerprints = fingerprints_of(thumbnails, digests)
if "--split" in sys.argv:
    aligned = np.concatenate([aligned, turned_pairs(thumbnails, fingerprints, labels)])
pairs = near_duplicate_pairs(fingerprints, labels, aligned)
searched = time.process_time()
suspect_labels(features, labels, np.zeros(count, int), np.arange(count))
found = int((pairs[:, 1] - pairs[:, 0] == count - copies).sum())
print(
    f"{count:,} images: {found} of {copies} copies and {len(pairs) - found} other pairs in "
    f"{searched - began:.0f} s; labels in {time.process_time() - searched:.0f} s; "
    f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB at most"
)
