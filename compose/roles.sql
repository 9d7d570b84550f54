-- Creates settleq's database and its three roles. Run it as a superuser, or as a user with
-- CREATEROLE and CREATEDB:
--
--   psql -f compose/roles.sql
--
-- It reads the passwords from SETTLEQ_ADMIN_PASSWORD, SETTLEQ_WORKER_PASSWORD and
-- SETTLEQ_AUDITOR_PASSWORD, and needs psql 15 or later. Then run `settleq migrate` as settleq_admin,
-- which grants the other two what they need.
--
-- It is idempotent: a rerun creates whatever is missing, sets the passwords, and keeps all data.

\set ON_ERROR_STOP on
\set admin_password ''
\set worker_password ''
\set auditor_password ''
\getenv admin_password SETTLEQ_ADMIN_PASSWORD
\getenv worker_password SETTLEQ_WORKER_PASSWORD
\getenv auditor_password SETTLEQ_AUDITOR_PASSWORD
SELECT '' IN (:'admin_password', :'worker_password', :'auditor_password') AS is_password_missing \gset
\if :is_password_missing
DO $$ BEGIN
    RAISE 'Set SETTLEQ_ADMIN_PASSWORD, SETTLEQ_WORKER_PASSWORD and SETTLEQ_AUDITOR_PASSWORD.';
END $$;
\endif

-- Revoking access to a database that this script did not create could lock its users out.
DO $$
DECLARE
    owner_name name := (SELECT pg_get_userbyid(datdba) FROM pg_database WHERE datname = 'settleq');
BEGIN
    IF owner_name <> 'settleq_admin' THEN
        RAISE 'The database settleq is owned by %, expected settleq_admin.', owner_name
            USING HINT = 'Rename that database, or make settleq_admin its owner.';
    END IF;
END $$;

BEGIN;
SET LOCAL client_min_messages = warning;  -- A repeated GRANT raises a notice.
SELECT format('CREATE ROLE %I', role_name)
FROM unnest(ARRAY['settleq_admin', 'settleq_worker', 'settleq_auditor']) AS role_name
WHERE to_regrole(role_name) IS NULL \gexec
-- Owns the tables: it migrates, erases and re-encrypts.
ALTER ROLE settleq_admin LOGIN PASSWORD :'admin_password';
-- Can only read and append facts, artifacts and bindings, and cannot delete an admitted chunk.
ALTER ROLE settleq_worker LOGIN PASSWORD :'worker_password';
-- Can only read.
ALTER ROLE settleq_auditor LOGIN PASSWORD :'auditor_password';
-- Only a superuser or a member of a role can create a database for it. Creating the role does not
-- give that membership.
SELECT 'GRANT settleq_admin TO CURRENT_USER' WHERE NOT current_setting('is_superuser')::boolean \gexec
COMMIT;

SELECT 'CREATE DATABASE settleq OWNER settleq_admin'
WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = 'settleq') \gexec

BEGIN;
SET LOCAL ROLE settleq_admin;  -- A NOINHERIT user's REVOKE would do nothing but warn.
REVOKE ALL ON DATABASE settleq FROM PUBLIC;
GRANT CONNECT ON DATABASE settleq TO settleq_worker, settleq_auditor, SESSION_USER;
COMMIT;

\connect settleq
REVOKE CREATE ON SCHEMA public FROM PUBLIC;
GRANT CREATE ON SCHEMA public TO settleq_admin;
