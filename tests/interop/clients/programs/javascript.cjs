// The AWS SDK for JavaScript: streamed and multipart uploads, ranges, conditions, a copy, pages and a batch delete.
const assert = require("node:assert/strict");
const { createHash } = require("node:crypto");
const { Readable } = require("node:stream");
const { S3, paginateListObjectsV2 } = require("@aws-sdk/client-s3");
const { Upload } = require("@aws-sdk/lib-storage");

const Bucket = process.argv[2];
const client = new S3({ endpoint: process.env.AWS_ENDPOINT_URL, forcePathStyle: true });
const noise = (size, seed) => createHash("shake128", { outputLength: size }).update(seed).digest();
const status = (request) => request.then(() => 200, (error) => error.$metadata.httpStatusCode);

async function read(Key, options = {}) {
  const { Body } = await client.getObject({ Bucket, Key, ...options });
  return Buffer.from(await Body.transformToByteArray());
}

async function main() {
  for (const seed of ["first", "second"]) {
    const big = noise(12 << 20, seed);
    await new Upload({ client, params: { Bucket, Key: "big.bin", Body: big } }).done();
    assert.ok(big.equals(await read("big.bin")));
    assert.ok(big.subarray(-100).equals(await read("big.bin", { Range: "bytes=-100" })));
  }
  const Key = "odd names/ünï+&=.txt";
  const note = noise(100_000, "note");
  const Body = Readable.from([note]);
  const { ETag } = await client.putObject({ Bucket, Key, Body, ContentLength: note.length, Metadata: { by: "js" } });
  await client.copyObject({ Bucket, Key: "copy", CopySource: `${Bucket}/${encodeURIComponent(Key)}` });
  assert.ok(note.equals(await read("copy")));
  console.log((await client.headObject({ Bucket, Key: "copy" })).Metadata);
  console.log(await status(read(Key, { IfNoneMatch: ETag })), await status(read("absent")));
  console.log(await status(client.putObject({ Bucket, Key, Body: "late", IfNoneMatch: "*" })));

  const listed = [];
  for await (const page of paginateListObjectsV2({ client, pageSize: 2 }, { Bucket })) {
    listed.push(...page.Contents);
  }
  console.log(listed.map((each) => [each.Key, each.Size, each.ETag]));
  await client.deleteObjects({ Bucket, Delete: { Objects: listed.map((each) => ({ Key: each.Key })) } });
  assert.equal(await status(read("big.bin", { Range: "bytes=5-9" })), 404);
}

main();
