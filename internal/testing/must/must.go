// Package must has the checks that all our tests share.
package must

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"
)

// Timeout bounds a wait that only a fault would make long.
const Timeout = time.Minute

// OK ends the test at an error.
func OK(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Value panics at an error, so that it can wrap a call with two results.
func Value[T any](value T, err error) T {
	Succeed(err)
	return value
}

// Succeed is OK where there is no test at hand.
func Succeed(err error) {
	if err != nil {
		panic(err)
	}
}

// Match ends the test unless err matches every target.
func Match(t testing.TB, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("the error is %v; want it to match %v", err, target)
		}
	}
}

// Explain wants an error that holds each phrase, and matches target unless that is nil.
func Explain(t testing.TB, err, target error, phrases ...string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		t.Fatalf("the error is %v; want %v", err, target)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("the error %q lacks %q", err, phrase)
		}
	}
}

// Eventually waits until a condition holds.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Timeout); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// Context ends after Timeout, or once the test has cleaned up what it made later.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	t.Cleanup(cancel)
	return ctx
}
