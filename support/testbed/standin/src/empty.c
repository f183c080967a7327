/* For libraries that only have to exist: not every compiler links from no source at all. */
typedef int nothing;
