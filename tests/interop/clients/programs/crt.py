"""The AWS Common Runtime, which splits every transfer into parts that run side by side."""

from __future__ import annotations

import os
import random
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from awscrt import auth, http, s3

PART = 5 << 20


def main(bucket: str) -> None:
    keys = auth.AwsCredentialsProvider.new_static(os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"])
    region = os.environ["AWS_REGION"]
    client = s3.S3Client(
        region=region,
        tls_mode=s3.S3RequestTlsMode.DISABLED,
        signing_config=s3.create_default_s3_signing_config(region=region, credential_provider=keys),
        part_size=PART,
        throughput_target_gbps=1,
    )

    def transfer(method: str, headers: dict[str, str], **options: Any) -> None:
        fields = http.HttpHeaders([("host", urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc), *headers.items()])
        kind = s3.S3RequestType.GET_OBJECT if method == "GET" else s3.S3RequestType.PUT_OBJECT
        request = client.make_request(type=kind, request=http.HttpRequest(method, f"/{bucket}/data", fields), **options)
        request.finished_future.result(60)

    crc = s3.S3ChecksumConfig(algorithm=s3.S3ChecksumAlgorithm.CRC32, location=s3.S3ChecksumLocation.TRAILER)
    validated = s3.S3ChecksumConfig(validate_response=True)
    for size in 3 * PART + 1, 2 * PART, 1000, 0:
        data = random.Random(size).randbytes(size)
        Path("up").write_bytes(data)
        transfer("PUT", {"content-length": str(size)}, send_filepath="up", checksum_config=crc)
        for _ in range(2):
            transfer("GET", {}, recv_filepath="down", checksum_config=validated)
            assert Path("down").read_bytes() == data
        print(Path("down").stat().st_size)


if __name__ == "__main__":
    main(sys.argv[1])
