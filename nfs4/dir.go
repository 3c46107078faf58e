package nfs4

import (
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"
)

const (
	// listingSize is the most that one READDIR returns: about a thousand entries.
	listingSize = 192 << 10
	// maxEntries ends a listing that the server never ends.
	maxEntries = 1 << 24
	maxNameLen = 1024
)

// listing is a place in the reading of a directory.
type listing struct {
	cookie, verifier uint64
	ended            bool
	count            int
	entries          []fs.DirEntry // fetched and not yet handed out
}

// ReadDir returns a directory's entries, sorted by name. Their Info takes no
// further call. A name is never "." or "..", and never holds a slash: a server
// that sends one with a slash gets [ErrBadReply].
func (f *FS) ReadDir(name string) ([]fs.DirEntry, error) {
	var l listing
	err := f.at(name, follow, func(dir place, base string) error {
		l = listing{}
		h, err := f.list(dir.child(base), &l)
		for err == nil && !l.ended {
			_, err = f.list(place{from: h}, &l)
		}
		return err
	})
	slices.SortStableFunc(l.entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	// A name that is replaced during the listing can come twice.
	return slices.CompactFunc(l.entries, func(a, b fs.DirEntry) bool { return a.Name() == b.Name() }), pathError("readdir", name, err)
}

// ReadDir reads on in a directory, in the server's order, as [fs.ReadDirFile]
// describes.
func (f *File) ReadDir(n int) ([]fs.DirEntry, error) {
	f.position.Lock()
	defer f.position.Unlock()
	var err error
	switch {
	case f.closed.Load():
		return nil, f.fail("readdir", fs.ErrClosed)
	case f.listing == nil:
		return nil, f.fail("readdir", syscall.ENOTDIR)
	}
	l := f.listing
	for err == nil && !l.ended && (n <= 0 || len(l.entries) < n) {
		_, err = f.fs.list(place{from: f.handle}, l)
	}
	if n > 0 && len(l.entries) == 0 && err == nil {
		return nil, io.EOF
	}
	if n <= 0 || n > len(l.entries) {
		n = len(l.entries)
	}
	entries := l.entries[:n:n]
	l.entries = l.entries[n:]
	return entries, f.fail("readdir", err)
}

// list fetches the next entries, and the directory's handle.
func (f *FS) list(dir place, l *listing) (h handle, err error) {
	var next listing
	err = f.client.do(f.ctx, repeatable, func(q *compound) {
		size := min(listingSize, q.session.fore.maxReply-smallResults)
		q.walk(dir)
		q.op(opGetFH)
		e := q.op(opReadDir)
		e.Uint64(l.cookie)
		e.Uint64(l.verifier)
		e.Uint32(size) // of the names
		e.Uint32(size) // of all
		(statMask | attrError).encode(e)
		q.MaxResults += int(size)
		q.footprint.observes = true
	}, func(q *compound) {
		q.walkResult(dir)
		h, next = q.getFHResult(), *l
		q.readDirResult(&next)
	})
	if err == nil && next.count > maxEntries {
		err = fmt.Errorf("the directory has more than %d entries, which is the limit", maxEntries)
	}
	if err == nil {
		*l = next
	}
	return h, err
}

func (c *compound) readDirResult(l *listing) {
	if !c.result(opReadDir) {
		return
	}
	d, start := &c.Results, l.cookie
	for l.verifier = d.Uint64(); d.Bool(); l.count++ {
		l.cookie = d.Uint64()
		name := d.Text()
		entry := c.attributes(statMask | attrError)
		switch entry.name = name; {
		case name == "." || name == "..": // some servers list them
		case !validName(name) || len(name) > maxNameLen:
			c.reject("a directory holds the impossible name %.100q", name)
		default:
			l.entries = append(l.entries, &entry)
		}
	}
	if l.ended = d.Bool(); !l.ended && l.cookie == start {
		c.reject("the listing of a directory does not advance")
	}
}
