package frwr

// list is a doubly linked list whose links lie in its items, so that adding or
// removing one neither searches nor allocates. The zero value is empty.
type list[T any] struct {
	head, tail *link[T]
	len        int
}

// link is an item's place in at most one list.
type link[T any] struct {
	item       *T
	list       *list[T]
	prev, next *link[T]
}

// first returns nil if the list is empty.
func (l *list[T]) first() *T {
	if l.head == nil {
		return nil
	}
	return l.head.item
}

// last returns nil if the list is empty.
func (l *list[T]) last() *T {
	if l.tail == nil {
		return nil
	}
	return l.tail.item
}

// push makes item the last, and takes its link out of any list that it was in.
func (l *list[T]) push(k *link[T], item *T) {
	if l.tail == k {
		return
	}
	k.unlink()
	k.item, k.list, k.prev = item, l, l.tail
	if l.tail == nil {
		l.head = k
	} else {
		l.tail.next = k
	}
	l.tail = k
	l.len++
}

// unlink does nothing to a link that is in no list.
func (k *link[T]) unlink() {
	l := k.list
	if l == nil {
		return
	}
	if k.prev == nil {
		l.head = k.next
	} else {
		k.prev.next = k.next
	}
	if k.next == nil {
		l.tail = k.prev
	} else {
		k.next.prev = k.prev
	}
	l.len--
	k.list, k.prev, k.next = nil, nil, nil
}
