package copier

import (
	"io"
	"io/fs"
	"sync"
)

// batchSize is how many entries of a directory are read at once.
const batchSize = 1024

// dirReader is an open directory.
type dirReader interface {
	ReadDir(n int) ([]fs.DirEntry, error)
	io.Closer
}

// listing reads a directory in batches, each while the one before is in use.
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
}

// all ends early if err is set.
func (l *listing) all(yield func(fs.DirEntry) bool) {
	var fetching sync.WaitGroup
	defer fetching.Wait()
	for more := true; more; fetching.Wait() {
		batch := l.batch
		if more = l.reader != nil; more {
			fetching.Go(l.fetch)
		}
		for _, entry := range batch {
			if !yield(entry) {
				return
			}
		}
	}
}

func (l *listing) close() {
	if l.reader != nil {
		_ = l.reader.Close() // it was only read
		l.reader = nil
	}
}
