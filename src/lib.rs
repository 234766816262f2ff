//! Messages, collectives and one-sided access for parallel jobs.
