package copier

import (
	"io"
	"io/fs"
	"slices"
	"strings"
)

// batchSize is how many entries of a directory are in memory at once.
const batchSize = 4096

// dirReader is an open directory.
type dirReader interface {
	ReadDir(n int) ([]fs.DirEntry, error)
	io.Closer
}

// listing reads a directory in batches, each in the order of its names.
type listing struct {
	reader dirReader // nil after the last batch, so that a deep walk holds few descriptors
	batch  []fs.DirEntry
	err    error
}

// list reads the first batch.
func list(dir directory) *listing {
	l := new(listing)
	if reader, err := dir.open(); err != nil {
		l.err = err
	} else {
		l.reader = reader
		l.fetch()
	}
	return l
}

func (l *listing) fetch() {
	if l.batch, l.err = l.reader.ReadDir(batchSize); l.err != nil || len(l.batch) < batchSize {
		l.close()
	}
	if l.err == io.EOF {
		l.err = nil
	}
	l.batch = byName(l.batch)
}

// byName also drops the second of a name, as one that is replaced during a listing can have.
func byName(entries []fs.DirEntry) []fs.DirEntry {
	slices.SortStableFunc(entries, func(a, b fs.DirEntry) int { return strings.Compare(a.Name(), b.Name()) })
	return slices.CompactFunc(entries, func(a, b fs.DirEntry) bool { return a.Name() == b.Name() })
}

// all ends early if err is set.
func (l *listing) all(yield func(fs.DirEntry) bool) {
	for {
		for _, entry := range l.batch {
			if !yield(entry) {
				return
			}
		}
		if l.reader == nil {
			return
		}
		l.fetch()
	}
}

func (l *listing) close() {
	if l.reader != nil {
		_ = l.reader.Close() // it was only read
		l.reader = nil
	}
}
