"""A training loop whose loader is slow. Its argument is the driver double of cuda_faults.c, which stands for a GPU."""

import ctypes
import sys
import time

from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        time.sleep(0.1)
        return index


def main():
    cuda = ctypes.CDLL(sys.argv[1])
    for batch in DataLoader(Slow(), num_workers=1):  # @next
        cuda.cuLaunchKernel(None, 10_000, 1, 1, 1, 1, 1, 0, None, None, None)
        cuda.cuCtxSynchronize()
        if batch == 0:
            print("running", flush=True)


main()
