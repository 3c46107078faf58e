// Package queue has the containers of the data path, which allocate only to grow.
package queue

// FIFO is a queue on a ring that grows. The zero value is empty.
type FIFO[T any] struct {
	ring       []T // its length is a power of two
	head, tail int
}

func (q *FIFO[T]) Len() int { return q.tail - q.head }

func (q *FIFO[T]) at(position int) *T { return &q.ring[position&(len(q.ring)-1)] }

func (q *FIFO[T]) First() T { return *q.at(q.head) }

func (q *FIFO[T]) grow() {
	larger := make([]T, max(2*len(q.ring), 4))
	for i := range q.Len() {
		larger[i] = *q.at(q.head + i)
	}
	q.ring, q.head, q.tail = larger, 0, q.Len()
}

// Next returns the empty place behind the tail, to be filled before Commit.
func (q *FIFO[T]) Next() *T {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	return q.at(q.tail)
}

func (q *FIFO[T]) Push(item T) {
	*q.Next() = item
	q.tail++
}

func (q *FIFO[T]) PushFirst(item T) {
	if q.Len() == len(q.ring) {
		q.grow()
	}
	q.head--
	*q.at(q.head) = item
}

func (q *FIFO[T]) Pop() T {
	var none T
	slot := q.at(q.head)
	item := *slot
	*slot = none
	q.head++
	return item
}

// Last returns the newest item, in its place.
func (q *FIFO[T]) Last() *T { return q.at(q.tail - 1) }

// Peek returns the oldest item, in its place.
func (q *FIFO[T]) Peek() *T { return q.at(q.head) }

// Drop is Pop for a large item that was used in its place.
func (q *FIFO[T]) Drop() {
	var none T
	*q.at(q.head) = none
	q.head++
}

// Commit makes the place that Next returned the newest item.
func (q *FIFO[T]) Commit() { q.tail++ }

// Keep takes out, in one pass, the items for which keep returns false.
func (q *FIFO[T]) Keep(keep func(T) bool) {
	for range q.Len() {
		if item := q.Pop(); keep(item) {
			q.Push(item)
		}
	}
}

// Extend lengthens a list by one item, which holds what it held before, for the
// caller to fill. Appending a whole one would build it on the stack first, and
// stall the processor on the copy.
func Extend[T any](list *[]T) *T {
	n := len(*list)
	if n < cap(*list) {
		*list = (*list)[:n+1]
	} else {
		var zero T
		*list = append(*list, zero)
	}
	return &(*list)[n]
}

// Spares keeps objects for reuse, the warmest first.
type Spares[T any] []*T

// Take returns nil if there is none.
func (s *Spares[T]) Take() *T {
	last := len(*s) - 1
	if last < 0 {
		return nil
	}
	item := (*s)[last]
	*s = (*s)[:last]
	return item
}

func (s *Spares[T]) Put(item *T) { *s = append(*s, item) }
