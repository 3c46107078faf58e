package rpcrdma

// fifo is a queue on a ring that grows. The zero value is empty.
type fifo[T any] struct {
	ring       []T // its length is a power of two
	head, tail int
}

func (q *fifo[T]) len() int { return q.tail - q.head }

func (q *fifo[T]) at(position int) *T { return &q.ring[position&(len(q.ring)-1)] }

func (q *fifo[T]) first() T { return *q.at(q.head) }

func (q *fifo[T]) grow() {
	larger := make([]T, max(2*len(q.ring), 4))
	for i := range q.len() {
		larger[i] = *q.at(q.head + i)
	}
	q.ring, q.head, q.tail = larger, 0, q.len()
}

// next returns the empty place behind the tail, to be filled before the tail moves.
func (q *fifo[T]) next() *T {
	if q.len() == len(q.ring) {
		q.grow()
	}
	return q.at(q.tail)
}

func (q *fifo[T]) push(item T) {
	*q.next() = item
	q.tail++
}

func (q *fifo[T]) pushFirst(item T) {
	if q.len() == len(q.ring) {
		q.grow()
	}
	q.head--
	*q.at(q.head) = item
}

func (q *fifo[T]) pop() T {
	var none T
	slot := q.at(q.head)
	item := *slot
	*slot = none
	q.head++
	return item
}

// withdraw takes an item out of a queue. It costs as much as the item's distance
// from the head, where the oldest are, which are also the first to time out or be
// answered.
func withdraw[T comparable](q *fifo[T], item T) {
	for position := q.head; position < q.tail; position++ {
		if *q.at(position) == item {
			for ; position > q.head; position-- {
				*q.at(position) = *q.at(position - 1)
			}
			q.pop()
			return
		}
	}
}

// extend lengthens a list by one item, which holds what it held before, for the
// caller to fill. Appending a whole one would build it on the stack first, and
// stall the processor on the copy.
func extend[T any](list *[]T) *T {
	n := len(*list)
	if n < cap(*list) {
		*list = (*list)[:n+1]
	} else {
		var zero T
		*list = append(*list, zero)
	}
	return &(*list)[n]
}

// spares keeps objects for reuse, the warmest first.
type spares[T any] []*T

// take returns nil if there is none.
func (s *spares[T]) take() *T {
	last := len(*s) - 1
	if last < 0 {
		return nil
	}
	item := (*s)[last]
	*s = (*s)[:last]
	return item
}

func (s *spares[T]) put(item *T) { *s = append(*s, item) }
