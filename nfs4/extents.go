package nfs4

import (
	"slices"
	"sort"
)

// extent is data that is being written, or that the server has taken and not yet
// committed.
type extent struct {
	offset int64
	data   []byte
	buffer *buffer // holds data
	writer *File

	serial   uint64 // its place among the file's writes
	verifier uint64 // of the server's reply
}

func (e *extent) end() int64 { return e.offset + int64(len(e.data)) }

// from returns the part of e from offset on.
func (e extent) from(offset int64) extent {
	e.offset, e.data = offset, e.data[offset-e.offset:]
	return e
}

// extentList is in order of offset, and no two extents overlap. So each holds the
// latest data for its bytes, and they can be written again in any order.
type extentList []*extent

// search returns the index of the first extent that ends after offset.
func (l extentList) search(offset int64) int {
	return sort.Search(len(l), func(i int) bool { return l[i].end() > offset })
}

// within returns the extents that have any of the bytes from start up to end.
func (l extentList) within(start, end int64) extentList {
	first := l.search(start)
	last := first
	for last < len(l) && l[last].offset < end {
		last++
	}
	return l[first:last]
}

// insert adds an extent in the place of any data that it covers.
func (l *extentList) insert(e extent) {
	e.buffer.hold()
	l.cut(e.offset, e.end())
	*l = slices.Insert(*l, l.search(e.offset), &e)
}

// cut takes out the bytes from start up to end.
func (l *extentList) cut(start, end int64) {
	first, hit, rests := l.search(start), l.within(start, end), make([]*extent, 0, 2)
	for _, e := range hit {
		if e.offset < start {
			head := *e
			head.data = e.data[:start-e.offset]
			rests = append(rests, &head)
			e.buffer.hold()
		}
		if e.end() > end {
			tail := e.from(end)
			rests = append(rests, &tail)
			e.buffer.hold()
		}
		e.buffer.release()
	}
	*l = slices.Replace(*l, first, first+len(hit), rests...)
}

// drop takes out the extents that match.
func (l *extentList) drop(matches func(*extent) bool) {
	*l = slices.DeleteFunc(*l, func(e *extent) bool {
		if !matches(e) {
			return false
		}
		e.buffer.release()
		return true
	})
}
