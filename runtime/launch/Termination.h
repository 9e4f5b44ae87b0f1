// SIGTERM as a request to stop, for a job that has something to save first.

#pragma once

namespace hp {

/// From now on SIGTERM, to the launcher or to a rank, only makes `terminationRequested` true. The
/// job then has its timeout to end. Call it before the ranks start.
void deferTermination();
bool isTerminationDeferred();

/// Ranks learn of it at different moments, or not at all, so they must agree on when to stop.
bool terminationRequested();
/// As a deferred SIGTERM does. Once its ranks have returned, the job dies of that signal.
void requestTermination();

} // namespace hp
