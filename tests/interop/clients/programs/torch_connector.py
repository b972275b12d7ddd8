"""The client inside the S3 connector for PyTorch, which is Mountpoint's: samples, a listing and a checkpoint."""

from __future__ import annotations

import os
import random
import sys

from s3torchconnectorclient._mountpoint_s3_client import MountpointS3Client


def main(bucket: str) -> None:
    client = MountpointS3Client(
        region=os.environ["AWS_REGION"],
        endpoint=os.environ["AWS_ENDPOINT_URL"],
        force_path_style=True,
        throughput_target_gbps=1,
    )

    def write(key: str, data: bytes) -> None:
        stream = client.put_object(bucket, key)
        stream.write(data)
        stream.close()

    samples = {f"train/{number:03}.jpg": random.Random(number).randbytes(20_000 + number) for number in range(12)}
    for key, data in samples.items():
        write(key, data)
    listed = [each for page in client.list_objects(bucket, "train/", "", 5) for each in page.object_info]
    print([(each.key, each.size, each.etag) for each in listed])
    for _ in range(2):
        assert {each.key: b"".join(client.get_object(bucket, each.key)) for each in listed} == samples
    for step in 1, 2:
        checkpoint = random.Random(step).randbytes(20 << 20)
        write("last.ckpt", checkpoint)
        assert client.head_object(bucket, "last.ckpt").size == len(checkpoint)
        assert b"".join(client.get_object(bucket, "last.ckpt")) == checkpoint


if __name__ == "__main__":
    main(sys.argv[1])
