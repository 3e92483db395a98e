-- For an agent that retention removed whole, the time of its newest record. A record dated later is no
-- redelivery: somebody uses the id again. For an erasure or a cut it is 0.
ALTER TABLE tombstones ADD COLUMN IF NOT EXISTS expired_us Int64;
