//! What `check --write` asks of a store: each thing that the cache, or a table's commit, relies on.
//!
//! The requests take the proxy's own way to the store, without the cache. A failure says what the store did, and what
//! would go wrong because of it.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::header::{IF_MATCH, IF_NONE_MATCH, RANGE};
use http::{Method, StatusCode};

use super::scratch::{Call, Reply, Scratch};
use crate::s3::xml::Element;
use crate::s3::{Listing, Operation, Version};

/// The smallest part, other than the last, that S3 takes.
const PART: usize = 5 << 20;
const RIVALS: u8 = 8;
const LOSES_COMMITS: &str = "so two writers of a table could overwrite each other's commit";

/// Tells the outcome of each trial as soon as it is known.
pub async fn run_all(scratch: &Scratch, tell: &mut impl FnMut(&str, Result<&str>)) {
    let written = versions(scratch).await;
    let can_write = written.is_ok();
    tell("writes", written);
    if !can_write {
        return;
    }
    tell("ranges", ranges(scratch).await);
    tell("If-None-Match", create_if_absent(scratch).await);
    tell("If-Match", replace_if_unchanged(scratch).await);
    tell("listings", listings(scratch).await);
    tell("multipart uploads", multipart(scratch).await);
    tell("deletes", deletes(scratch).await);
}

async fn versions(scratch: &Scratch) -> Result<&'static str> {
    let mut seen = Vec::new();
    for data in ["first", "other"] {
        scratch.put("object", data)?.succeed().await?;
        let got = scratch.get("object")?.succeed().await?;
        ensure!(
            got.body == data,
            "a GET right after a PUT did not give the bytes that were written"
        );
        let head = scratch
            .call(Operation::HeadObject, Method::HEAD, "object")?
            .succeed()
            .await?;
        ensure!(
            version(&head)? == version(&got)?,
            "HEAD and GET disagree on an object's ETag or size"
        );
        seen.push(version(&got)?);
    }
    ensure!(
        seen.first() != seen.last(),
        "an overwrite kept the object's ETag, so the cache would go on serving the old bytes"
    );
    Ok("an overwrite shows at once, with a new ETag")
}

fn version(reply: &Reply) -> Result<Version> {
    let (version, _) = Version::of_reply(reply.status, &reply.headers)
        .context("an answer lacks a strong ETag or the object's size, so nothing could be cached")?;
    Ok(version)
}

async fn ranges(scratch: &Scratch) -> Result<&'static str> {
    scratch.put("ranges", "0123456789")?.succeed().await?;
    for (range, expected) in [("bytes=2-4", "234"), ("bytes=-3", "789"), ("bytes=8-99", "89")] {
        let reply = scratch.get("ranges")?.header(RANGE, range)?.send().await?;
        ensure!(
            reply.status == StatusCode::PARTIAL_CONTENT && reply.body == expected,
            "a GET of {range} got {reply} with {} bytes, and not that range",
            reply.body.len()
        );
        version(&reply)?;
    }
    let past_the_end = scratch.get("ranges")?.header(RANGE, "bytes=10-19")?.send().await?;
    ensure!(
        past_the_end.status == StatusCode::RANGE_NOT_SATISFIABLE,
        "a range past the object's end got {past_the_end}, and not 416"
    );
    Ok("a range, a suffix and a range past the end are answered as S3 does")
}

async fn create_if_absent(scratch: &Scratch) -> Result<&'static str> {
    let create = |key, data: Vec<u8>| scratch.put(key, data)?.header(IF_NONE_MATCH, "*");
    create("commit", "first".into())?.succeed().await?;
    let second = create("commit", "second".into())?;
    must_be_refused(second, "a PUT with If-None-Match: * over an existing object").await?;
    ensure!(
        scratch.get("commit")?.succeed().await?.body == "first",
        "a PUT that was refused still replaced the object, {LOSES_COMMITS}"
    );
    let race = (0..RIVALS).map(|rival| async move { create("race", vec![rival])?.send().await });
    let replies = try_join_all(race).await?;
    let winners = replies.iter().filter(|reply| reply.is_success()).count();
    // S3 may answer all rivals with a conflict, and they then try again. Any other error leaves the race undecided.
    if let Some(failed) = replies
        .iter()
        .find(|reply| winners == 0 && !reply.has_failed_its_condition())
    {
        bail!("none of {RIVALS} PUTs at once with If-None-Match: * succeeded; one got {failed}");
    }
    if winners == 0 {
        create("race", Vec::new())?.succeed().await?;
    }
    ensure!(
        winners <= 1,
        "{winners} of {RIVALS} PUTs at once with If-None-Match: * created the same object, {LOSES_COMMITS}"
    );
    Ok("an object is created only once, even by writers that race")
}

async fn replace_if_unchanged(scratch: &Scratch) -> Result<&'static str> {
    let old = scratch.put("pointer", "one")?.succeed().await?;
    let replace = |data| scratch.put("pointer", data)?.header(IF_MATCH, old.etag()?);
    replace("two")?.succeed().await?;
    must_be_refused(replace("three")?, "a PUT with If-Match for an outdated ETag").await?;
    let read = scratch.get("pointer")?.header(IF_MATCH, old.etag()?)?.send().await?;
    ensure!(
        read.status == StatusCode::PRECONDITION_FAILED,
        "a GET with If-Match for an outdated ETag got {read}, so a client that reads ranges could mix two versions"
    );
    Ok("an outdated ETag can neither write nor read")
}

async fn must_be_refused(call: Call<'_>, what: &str) -> Result<()> {
    let reply = call.send().await?;
    ensure!(
        !reply.is_success(),
        "the store ignores the condition: {what} succeeded, {LOSES_COMMITS}"
    );
    ensure!(reply.has_failed_its_condition(), "{what} got {reply}, and not 412");
    Ok(())
}

async fn listings(scratch: &Scratch) -> Result<&'static str> {
    const KEYS: [&str; 4] = ["list/a", "list/b +é", "list/c/1", "list/d"];
    let mut written = Vec::new();
    for key in KEYS {
        scratch.put(key, key)?.succeed().await?;
        written.push((
            scratch.full_key(key),
            Some(version(&scratch.get(key)?.succeed().await?)?),
        ));
    }
    let keys_in = |objects: &[(String, Option<Version>)]| Vec::from_iter(objects.iter().map(|(key, _)| key.clone()));

    let (listed, _) = all_pages(scratch, &[("max-keys", "3")]).await?;
    ensure!(
        keys_in(&listed) == keys_in(&written),
        "a listing in pages of 3 gave {:?}, and not the 4 keys that were just written, in order",
        keys_in(&listed)
    );
    ensure!(
        listed == written,
        "a listing and a GET disagree on an ETag or a size, so every listing would look like a change"
    );
    let (listed, directories) = all_pages(scratch, &[("delimiter", "/")]).await?;
    ensure!(
        (listed.len(), directories) == (3, 1),
        "a listing with a delimiter gave {} keys and {directories} common prefixes, and not 3 and 1",
        listed.len()
    );
    let (listed, _) = all_pages(scratch, &[("start-after", &scratch.full_key("list/c"))]).await?;
    ensure!(
        listed == written[2..],
        "a listing with start-after gave {:?}, and not the last 2 keys",
        keys_in(&listed)
    );
    Ok("new keys show at once and in order, with pages, a delimiter and start-after")
}

/// The keys and versions under `list/`, and the number of common prefixes.
async fn all_pages(scratch: &Scratch, parameters: &[(&str, &str)]) -> Result<(Vec<(String, Option<Version>)>, usize)> {
    const MOST_PAGES: usize = 10;
    let (mut objects, mut directories) = (Vec::new(), 0);
    let mut token: Option<String> = None;
    for _ in 0..MOST_PAGES {
        let mut call = scratch.list("list/")?;
        for (name, value) in parameters {
            call = call.query(name, value);
        }
        if let Some(token) = &token {
            call = call.query("continuation-token", token);
        }
        let reply = call.succeed().await?;
        let (page, _) = Listing::parse("bucket", &reply.body).context("a listing cannot be parsed")?;
        objects.extend(
            page.objects
                .into_iter()
                .map(|each| (each.name.key().to_owned(), each.version)),
        );
        directories += page.directories.len();
        if !reply.field("IsTruncated").is_ok_and(|flag| flag == "true") {
            return Ok((objects, directories));
        }
        token = Some(reply.field("NextContinuationToken")?);
    }
    bail!("a listing of 4 keys did not end within {MOST_PAGES} pages")
}

async fn multipart(scratch: &Scratch) -> Result<&'static str> {
    let data = Bytes::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(PART + 100));
    let (_, completion) = upload(scratch, "parts", &[data.slice(..PART), data.slice(PART..)]).await?;
    completion.header(IF_NONE_MATCH, "*")?.succeed().await?;
    let seam = format!("bytes={}-", PART - 100);
    let read = scratch.get("parts")?.header(RANGE, &seam)?.succeed().await?;
    ensure!(
        read.body == data[PART - 100..],
        "the bytes where two parts meet are not those that were sent"
    );

    let (id, completion) = upload(scratch, "parts", &["rival".into()]).await?;
    let what = "a completion with If-None-Match: * over an existing object";
    must_be_refused(completion.header(IF_NONE_MATCH, "*")?, what).await?;
    // Some stores end an upload whose completion they have refused.
    let aborted = scratch.abort("parts", &id)?.send().await?;
    ensure!(
        aborted.is_success() || aborted.status == StatusCode::NOT_FOUND,
        "an abort got {aborted}"
    );
    Ok("parts are joined in order, and a completion keeps its condition")
}

/// Sends the parts, and gives the upload's id and the call that completes it.
async fn upload<'a>(scratch: &'a Scratch, key: &str, parts: &[Bytes]) -> Result<(String, Call<'a>)> {
    let create = scratch.call(Operation::CreateMultipartUpload, Method::POST, key)?;
    let id = create.query("uploads", "").succeed().await?.field("UploadId")?;
    let mut list = Element::new("CompleteMultipartUpload");
    for (number, data) in (1..).zip(parts) {
        let call = scratch
            .call(Operation::UploadPart, Method::PUT, key)?
            .body(data.clone());
        let call = call.query("uploadId", &id).query("partNumber", &format!("{number}"));
        let reply = call.succeed().await?;
        list = list.with(
            Element::new("Part")
                .with_text("PartNumber", number)
                .with_text("ETag", reply.etag()?),
        );
    }
    let complete = scratch.call(Operation::CompleteMultipartUpload, Method::POST, key)?;
    let complete = complete.query("uploadId", &id).body(list.to_document());
    Ok((id, complete))
}

async fn deletes(scratch: &Scratch) -> Result<&'static str> {
    scratch.delete("object")?.succeed().await?;
    let read = scratch.get("object")?.send().await?;
    ensure!(
        read.status == StatusCode::NOT_FOUND,
        "a GET right after a DELETE got {read}, and not 404"
    );
    Ok("a deleted object is gone at once")
}
