-- Typed views over `logged`: the events of one or more ledgers, each with its ledger's number. Two runs share addresses.
-- Fields are taken out of a payload before a join or a window, which would otherwise hold every payload in memory.

-- Without what a stage decided before it was halted and began again. Its calls and episodes still count.
CREATE VIEW latest AS
SELECT logged.* FROM logged
LEFT JOIN (SELECT ledger, max(seq) AS begun FROM logged WHERE kind = 'begin' GROUP BY ledger) USING (ledger)
WHERE seq >= coalesce(begun, 0);

-- Every attempt at a call, and every reply that an episode shares with another instead of making a call.
CREATE VIEW requests AS
WITH sent AS (
    SELECT
        ledger,
        payload->>'address' AS address,
        (payload->>'attempt')::INTEGER AS attempt,
        payload->>'role' AS role,
        payload->>'$.request.model.model' AS model,
        (payload->>'reserved_usd')::DOUBLE AS reserved_usd,
        (payload->>'reused') IS NOT NULL AS reused,
        (payload->>'shared') IS NOT NULL AS shared,
        (payload->>'saved_seconds')::DOUBLE AS saved_seconds
    FROM logged WHERE kind = 'call'
), settled AS (
    SELECT
        ledger,
        payload->>'address' AS address,
        (payload->>'attempt')::INTEGER AS attempt,
        CASE
            WHEN kind = 'reply' THEN 'replied'
            WHEN (payload->>'maybe_billed') = 'false' THEN 'refused'
            WHEN (payload->>'reply') IS NOT NULL THEN 'discarded'
        END AS outcome,
        (payload->>'$.reply.usage.input_tokens')::BIGINT AS input_tokens,
        (payload->>'$.reply.usage.output_tokens')::BIGINT AS output_tokens,
        (payload->>'$.reply.usage.cache_read_tokens')::BIGINT AS cache_read_tokens,
        (payload->>'$.reply.usage.cache_write_tokens')::BIGINT AS cache_write_tokens,
        (payload->>'$.reply.usage.thinking_tokens')::BIGINT AS thinking_tokens,
        (payload->>'$.reply.usage.searches')::BIGINT AS searches,
        (payload->>'usd')::DOUBLE AS usd,
        payload->>'$.reply.text' AS reply,
        payload->'$.reply.tool_call' AS tool_call,
        payload->'$.reply.parts' AS parts,
        payload->>'message' AS error
    FROM logged WHERE kind IN ('reply', 'error')
)
SELECT
    split_part(address, '/', 1) AS stage,
    address,
    nullif(url_decode(regexp_extract(address, '/node=([^/]*)', 1)), '') AS node,
    nullif(url_decode(regexp_extract(address, '/(?:task|skill)=([^/]*)', 1)), '') AS task,
    attempt, role, model, coalesce(outcome, 'unknown') AS outcome,
    input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, thinking_tokens, searches,
    reserved_usd, usd, reply, tool_call, error, parts, reused, shared, saved_seconds
FROM sent LEFT JOIN settled USING (ledger, address, attempt);

CREATE VIEW calls AS SELECT * EXCLUDE (shared, saved_seconds) FROM requests WHERE NOT shared;

CREATE VIEW prompts AS
WITH parts AS (
    SELECT payload->>'address' AS address, payload->>'$.request.messages[*]' AS hashes
    FROM logged WHERE kind = 'call'
    QUALIFY row_number() OVER (PARTITION BY ledger, payload->>'address' ORDER BY seq DESC) = 1
), turns AS (
    SELECT address, generate_subscripts(hashes, 1) AS turn, unnest(hashes) AS hash FROM parts
), texts AS (
    SELECT hash, first(data) AS data FROM artifacts WHERE hash IN (SELECT hash FROM turns) GROUP BY hash
)
SELECT address, turn, decode(data)->>'role' AS speaker, decode(data)->>'text' AS text
FROM turns JOIN texts USING (hash);

CREATE VIEW episodes AS
SELECT * EXCLUDE (ledger, seq) FROM (SELECT
    ledger,
    seq,
    split_part(payload->>'address', '/', 1) AS stage,
    payload->>'address' AS address,
    nullif(url_decode(regexp_extract(payload->>'address', '/node=([^/]*)', 1)), '') AS node,
    payload->>'task' AS task,
    payload->>'pool' AS pool,
    payload->>'$.case.id' AS case_id,
    payload->>'harness' AS harness,
    payload->>'outcome' AS outcome,
    payload->>'reason' AS reason,
    json_array_length(payload, '$.steps')::INTEGER AS steps,
    (payload->>'calls')::INTEGER AS calls,
    (payload->>'tokens')::BIGINT AS tokens,
    (payload->>'cost')::DOUBLE AS cost,
    (payload->>'score')::DOUBLE AS score,
    payload->'steps' AS trajectory,
    coalesce(nullif(regexp_extract(payload->>'address', '/trial=(\d+)/', 1), ''), '1')::INTEGER AS trial
FROM logged WHERE kind = 'episode')
QUALIFY row_number() OVER (PARTITION BY ledger, address ORDER BY seq DESC) = 1;

CREATE VIEW worlds AS
SELECT
    payload->>'address' AS address,
    payload->>'node' AS node,
    payload->>'task' AS task,
    payload->>'$.program.name' AS name,
    payload->>'$.program.source' AS source,
    payload->'design' AS design,
    payload->'audits' AS audits,
    (payload->>'screening_wins')::INTEGER AS screening_wins,
    (payload->>'problem') IS NULL AS passed,
    payload->>'problem' AS problem
FROM latest WHERE kind = 'world';

CREATE VIEW generated_cases AS
WITH written AS (
    SELECT payload->>'address' AS address, payload->>'task' AS task, unnest(payload->'$.cases[*]') AS one
    FROM latest WHERE kind = 'cases'
)
SELECT
    regexp_extract(address, '/built=(\d+)', 1)::INTEGER AS world,
    task,
    one->>'aspect' AS aspect,
    one->'instance' AS instance,
    one->>'$.example.case' AS case_id,
    one->>'refused_by' AS refused_by,
    one->>'problem' AS problem,
    'model-written' AS label
FROM written;

CREATE VIEW proposals AS
SELECT
    payload->>'address' AS address,
    payload->>'$.proposal.module.node' AS node,
    payload->>'$.proposal.change' AS change,
    payload->>'$.proposal.module.id' AS module,
    payload->>'$.proposal.module.kind' AS kind,
    payload->>'$.proposal.module.source' AS source,
    payload->'$.proposal.evidence' AS evidence,
    payload->>'problem' AS problem
FROM latest WHERE kind = 'proposal';

CREATE VIEW gates AS
SELECT
    payload->>'address' AS address,
    payload->>'node' AS node,
    (payload->>'iteration')::INTEGER AS iteration,
    payload->>'module' AS module,
    payload->>'$.tasks[*]' AS tasks,
    payload->>'change' AS change,
    (payload->>'kept')::BOOLEAN AS kept,
    (payload->>'pairs')::INTEGER AS pairs,
    (payload->>'wins')::INTEGER AS wins,
    (payload->>'losses')::INTEGER AS losses,
    (payload->>'left_out')::INTEGER AS left_out,
    (payload->>'reused')::INTEGER AS reused
FROM latest WHERE kind = 'gate';

CREATE VIEW candidates AS
SELECT
    (payload->>'number')::INTEGER AS number,
    payload->>'node' AS node,
    (payload->>'parent')::INTEGER AS parent,
    payload->>'origin' AS origin,
    payload->>'summary' AS summary,
    payload->>'harness_id' AS harness,
    payload->'harness' AS parts,
    payload->>'problem' AS problem,
    (payload->>'episodes')::INTEGER AS episodes,
    (payload->>'rival')::INTEGER AS rival,
    (payload->>'lead')::DOUBLE AS lead,
    (payload->>'error')::DOUBLE AS error,
    (payload->>'leader')::INTEGER AS leader,
    (payload->>'leader_gain')::DOUBLE AS leader_gain
FROM latest WHERE kind = 'candidate';

CREATE VIEW choices AS
SELECT payload->>'task' AS task, payload->>'harness' AS harness, payload->>'name' AS modules,
    payload->>'hash' AS hash
FROM latest WHERE kind = 'choice';

CREATE VIEW teamwork AS
WITH answers AS (
    SELECT payload->>'address' AS address, payload->'$.contributions[*]' AS turns
    FROM logged WHERE kind = 'teamwork'
    QUALIFY row_number() OVER (PARTITION BY ledger, payload->>'address' ORDER BY seq DESC) = 1
), turns AS (
    SELECT address, generate_subscripts(turns, 1) AS turn, unnest(turns) AS done FROM answers
)
SELECT
    split_part(address, '/', 1) AS stage,
    address,
    regexp_extract(address, '/role=([^/]*)', 1) AS role,
    turn,
    done->>'member' AS member,
    done->>'part' AS part,
    json_array_length(done, '$.usage')::INTEGER AS calls,
    done->>'problem' AS problem
FROM turns;
