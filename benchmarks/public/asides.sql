-- The coordinator's training episodes with a Thinker or a Verifier, against their first Worker alone on the same case.
WITH led AS (
    SELECT e.task, e.case_id, e.outcome,
        arg_min(t.part, (t.address, t.turn)) FILTER (t.part <> 'worker') AS aside,
        arg_min(t.member, (t.address, t.turn)) FILTER (t.part = 'worker') AS worker
    FROM episodes e JOIN teamwork t ON starts_with(t.address, e.address || '/')
    WHERE e.stage = 'coordinator' AND e.pool = 'practice'
    GROUP BY e.address, e.task, e.case_id, e.outcome
)
SELECT aside, count(*) AS episodes,
    count(*) FILTER (led.outcome = 'won') AS won,
    count(*) FILTER (alone.outcome = 'won') AS won_alone
FROM led JOIN episodes alone USING (task, case_id)
WHERE aside IS NOT NULL AND starts_with(alone.address, 'profile/lead=' || worker || '/')
GROUP BY aside ORDER BY aside
